"""What the code interpreter adds to the base root: Python packages, and its notebook server."""

import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from keiki.images import debian
from keiki.images.base import ensure_root
from keiki.images.cache import Cache, fingerprint
from keiki.images.interpreter.packages import PINS

SITE = "/usr/local/lib/python3.11/dist-packages"
# Cells run as root, as they do on E2B.
START = (
    "sudo env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "
    "HOME=/root USER=root LANG=C.UTF-8 setsid --fork sh -c "
    "'while sleep 0.1; do python3 -I -m keiki_notebook.server; done >/var/log/notebook.log 2>&1' "
    ">/dev/null 2>&1"
)
READY = "curl -fs http://127.0.0.1:49999/health || { tail /var/log/notebook.log; false; }"
_BOOT_SCRIPT = f"#!/bin/sh\n{START}\nuntil ({READY}) >/dev/null 2>&1; do sleep 0.1; done\n"
INSTALL = (
    f"printf %s {shlex.quote(_BOOT_SCRIPT)} > /etc/rc.local && chmod +x /etc/rc.local && "
    "python3 -m keiki_notebook.install"
)

_SERVER = Path(__file__).with_name("keiki_notebook")
_PACKAGES_RECIPE = (1, debian.STABLE, PINS.split())
_UNUSED = ("bin", "share", "pandas/tests", "matplotlib/tests", "numpy/*/tests", "numpy/tests")


def archives() -> dict[str, Callable[[Cache], Path]]:
    """The tars to unpack in SITE, by a digest of each. Getting the first one may download."""
    return {fingerprint(_PACKAGES_RECIPE): ensure_packages, _server_digest(): _ensure_server}


def ensure_packages(cache: Cache) -> Path:
    def build(root: Path) -> str:
        cache.progress("code interpreter: downloading Python packages")
        python, site = _python_of(ensure_root(cache).root), root.with_name("site")
        options = ("--quiet", "--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir")
        debian.output(*python, "-m", "pip", "install", *options, f"--target={site}", *PINS.split())
        for pattern in _UNUSED:
            for path in site.glob(pattern):
                shutil.rmtree(path)
        cache.progress("code interpreter: compiling")
        debian.output(*python, "-m", "compileall", "-q", "-j0", "-d", SITE, site)
        _pack(root, site, ".")
        shutil.rmtree(site)
        return ""

    return cache.ensure("interpreter", _PACKAGES_RECIPE, build).root / "files.tar"


def _server_digest() -> str:
    return fingerprint([(file.name, file.read_bytes()) for file in sorted(_SERVER.glob("*.*"))])


def _ensure_server(cache: Cache) -> Path:
    def build(root: Path) -> str:
        _pack(root, _SERVER.parent, _SERVER.name, "--exclude=__pycache__")
        return ""

    return cache.ensure("notebook", _server_digest(), build).root / "files.tar"


def _pack(root: Path, folder: Path, name: str, *options: str) -> None:
    root.mkdir()
    tar = ("tar", "--create", f"--file={root}/files.tar", "--mode=a+rX,go-w", *options)
    debian.output(*tar, f"--directory={folder}", name)


def _python_of(root: Path) -> tuple[str | Path, ...]:
    """The guests' Python on the host, so pip picks their wheels but has the host's settings."""
    loader = next(root.glob("usr/lib/*-linux-*/ld-linux*.so.*"))
    return (
        *(
            "setpriv",
            "--pdeathsig=KILL",
            "env",
            "--unset=PYTHONPATH",
            "--unset=PYTHONPYCACHEPREFIX",
        ),
        *(f"PYTHONHOME={root}/usr", loader, "--library-path", loader.parent),
        *(root / "usr/bin/python3.11", "-s", "-B", "-P"),
    )
