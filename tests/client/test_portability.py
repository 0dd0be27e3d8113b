"""The client on a system that cannot run the server, as far as Linux can stand in for one."""

import email
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
BUILD = """
import sys
from setuptools import build_meta
from setuptools.command import bdist_wheel
sys.platform = sys.argv[1]
build_meta.build_wheel("dist")
"""
USE = """
import sys, zlib  # zlib reads the wheel.
POSIX_ONLY = "fcntl", "grp", "pwd", "resource", "termios"
sys.modules.update(dict.fromkeys([*POSIX_ONLY, *sys.argv[2:]]))
before = set(sys.modules)
import keiki
assert set(sys.modules) - before == {"keiki"}, set(sys.modules) - before
assert keiki.__file__.startswith(sys.argv[1])
import importlib.metadata
[plugin] = importlib.metadata.distribution("keiki").entry_points.select(group="pytest11")
assert plugin.load().forked
assert "e2b" not in sys.modules
with keiki.Sandbox.create() as sandbox:
    print(sandbox.map(["echo mapped"])[0].stdout, keiki.AsyncSandbox.__name__)
assert all(name.startswith("keiki.client") for name in sys.modules if name.startswith("keiki."))
"""
IMPORTED_AS = {"dnspython": "dns", "protobuf": "google.protobuf"}


def build(folder, platform):
    """With no compiler on the PATH."""
    shutil.copytree(
        CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info")
    )
    for file in CHECKOUT.iterdir():
        if file.is_file():
            shutil.copy(file, folder)
    argv = [sys.executable, "-c", BUILD, platform]
    done = subprocess.run(argv, cwd=folder, env={"PATH": "/none"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return next(folder.glob("dist/*.whl"))


def test_the_client_needs_no_compiler_and_nothing_of_the_server(server, tmp_path):
    assert build(tmp_path / "linux", "linux")
    wheel = build(tmp_path / "mac", "darwin")
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        required = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")

    def needed_on(platform):
        where = {"sys_platform": platform, "extra": ""}
        parsed = map(Requirement, required)
        return {each.name for each in parsed if not each.marker or each.marker.evaluate(where)}

    assert needed_on("darwin") == needed_on("win32") > {"e2b"}
    # httpx brings h11 along.
    servers_own = needed_on("linux") - needed_on("darwin") - {"h11"}
    assert servers_own > {"aiohttp", "numpy", "pyseccomp", "sqlalchemy"}
    blocked = [IMPORTED_AS.get(name, name.replace("-", "_")) for name in servers_own]
    done = subprocess.run(
        [sys.executable, "-c", USE, wheel, *blocked],
        cwd="/",
        env=os.environ | {"PYTHONPATH": str(wheel)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["mapped", "AsyncSandbox"], done.stderr
