"""The trees that `keiki setup` builds, tried in a chroot."""

import os
import stat
import subprocess

import pytest

from keiki.errors import HostError
from keiki.images import Cache, debian
from keiki.images.criu import ensure_criu
from keiki.images.runtime import ensure_runtime


@pytest.fixture
def as_user(images, tmp_path):
    """Runs a login shell in a throwaway overlay of the base root."""

    def run(script):
        mount = f"""
            cd {tmp_path}; mount -t tmpfs scratch .; cd {tmp_path}; mkdir upper work root
            mount -t overlay -o lowerdir={images.base_root},upperdir=upper,workdir=work base root
            mount -t proc proc root/proc; mount --rbind /dev root/dev; hostname unlisted
            exec chroot --userspec=1000:1000 root env -i HOME=/home/user PATH=/own:/usr/bin \
                bash -lec "$0"
        """
        argv = ["unshare", "--mount", "--uts", "sh", "-ec", mount, script]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_a_login_is_silent_and_keeps_the_path(as_user):
    assert as_user("echo $PATH; umask; id -un; sudo id -un") == (
        "/home/user/.local/bin:/own:/usr/bin\n0022\nuser\nroot\n"
    )


def test_the_base_has_its_tools(as_user):
    script = """
        cd; echo 'int main() {}' > a.cc; make -s a; ./a
        for tool in python git curl node npm ps; do $tool --version > /dev/null; done
        ip -V > /dev/null; python3 -c 'import ensurepip'; tput -T xterm-256color colors
        pip install --no-index pip
    """
    output = as_user(script)
    assert output.startswith("256\n")
    assert "already satisfied" in output


def test_the_base_keeps_nothing_of_the_host(images):
    etc = images.base_root / "etc"
    assert (etc / "resolv.conf").read_text() == (etc / "machine-id").read_text() == ""
    assert (etc / "hostname").read_text() == "sandbox\n"
    assert sorted(os.listdir(etc / "apt/apt.conf.d")) == ["01autoremove", "70debconf"]
    assert debian.output("find", images.base_root, "-type", "b,c") == ""
    assert stat.S_IMODE(images.base_root.parent.stat().st_mode) == 0o700


@pytest.fixture
def runtime_of(images, isolation):
    """Builds a runtime around a given agent, in a cache that has the real Python."""
    folder = isolation.new_folder("cache")
    for python in Cache().directory.glob("python-*"):
        (folder / python.name).mkdir()
        debian.output("cp", "--archive", f"{python}/.", folder / python.name)

    def build(main):
        (folder / "keiki/guest").mkdir(parents=True, exist_ok=True)
        (folder / "keiki/__init__.py").touch()
        (folder / "keiki/guest/__init__.py").touch()
        (folder / "keiki/guest/main.py").write_text(f"def main():\n    {main}\n")
        return ensure_runtime(Cache(folder), folder / "keiki")

    return build


def test_the_runtime_needs_nothing_from_the_image_and_follows_the_agent(runtime_of, tmp_path):
    before = runtime_of("pass")
    umask = os.umask(0o077)
    try:
        runtime = runtime_of("import asyncio, ctypes, hashlib, json, tarfile, zlib; print('é')")
    finally:
        os.umask(umask)
    assert runtime.digest != before.digest
    assert before.root.exists()

    tmp_path.chmod(0o755)
    (tmp_path / ".keiki").mkdir()
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/ld.so.preload").write_text("/lib/of-the-image.so\n")
    enter = f'mount --bind {runtime.root} .keiki && exec chroot --userspec=5:5 . "$@"'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", enter, "-", *runtime.argv],
        env={**runtime.environment, "PATH": os.environ["PATH"]},
        cwd=tmp_path,
        capture_output=True,
    )
    assert (done.stdout.decode(), done.stderr) == ("é\n", b"")


def test_another_criu_root_can_be_chosen(images, tmp_path, monkeypatch):
    monkeypatch.setenv("KEIKI_CRIU_ROOT", str(images.criu.root))
    assert ensure_criu(Cache(tmp_path)) == images.criu
    monkeypatch.setenv("KEIKI_CRIU_ROOT", str(tmp_path))
    with pytest.raises(HostError, match="has no /usr/sbin/criu"):
        ensure_criu(Cache(tmp_path))


def test_an_empty_mirror_gives_its_error_and_leaves_no_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("KEIKI_DEBIAN_MIRROR", f"copy://{tmp_path}/nothing")
    monkeypatch.delenv("KEIKI_CRIU_ROOT", raising=False)
    with pytest.raises(HostError, match="nothing") as raised:
        ensure_criu(Cache(tmp_path))
    assert "KEIKI_DEBIAN_MIRROR" in raised.value.hint
    assert os.listdir(tmp_path) == ["criu.lock"]
