"""The package works away from the checkout. Its dependencies are borrowed, as there is no net."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from e2b import Sandbox

CHECKOUT = Path(__file__).parents[2]


def run(*argv, cwd="/"):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed to a new repository, with nothing built."""
    folder = tmp_path / "repository"
    ignore = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.so", "*.egg-info", "*.pyc")
    shutil.copytree(CHECKOUT, folder, ignore=ignore)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=folder)
    return folder


def install(source, folder):
    """Return the new environment's `keiki` program and the package's files."""
    venv.create(folder)
    packages = next(folder.glob("lib/python*/site-packages"))
    # A path in a .pth file has its own .pth files ignored, so the checkout stays out of reach.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(folder / "bin/python", "-m", "pip", "install", *offline, source)
    package = packages / "keiki"
    files = {path.relative_to(package) for path in package.rglob("*") if path.suffix != ".pyc"}
    return folder / "bin/keiki", files


def test_a_wheel_and_a_git_url_install_and_run(repository, tmp_path, start_server):
    sources = repository / "src/keiki"
    expected = {path.relative_to(sources) for path in sources.rglob("*.*") if path.suffix != ".c"}
    from_git, git_files = install(f"git+file://{repository}", tmp_path / "git")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    from_wheel, wheel_files = install(next(tmp_path.glob("*.whl")), tmp_path / "wheel")
    shutil.rmtree(repository)

    assert git_files == wheel_files >= expected
    assert any(file.match("libzygote*.so") for file in wheel_files)

    server = start_server(program=[from_wheel])
    assert server.key in run(from_git, "env", "--data-dir", server.data_dir)
    source = Sandbox.create(**server.sdk)
    source.files.write("note", "forked")
    [copy] = source.fork(count=1)
    assert copy.files.read("note") == "forked"
