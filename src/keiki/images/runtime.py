"""The guest agent and the private Python that it runs on.

bin/python3        the interpreter
lib/               its loader and shared libraries
lib/python3.N/     the standard library as bytecode, and the agent
"""

import hashlib
import os
import re
import shutil
from pathlib import Path

from keiki.images import debian
from keiki.images.cache import Cache, Entry, fingerprint
from keiki.toolchain import RUNTIME_MOUNT, Runtime

PACKAGE = Path(__file__).parent.parent

_REVISION = 1
_PACKAGES = ("python3-minimal", "libpython3-stdlib")
_UNUSED = (
    *("__pycache__", "config-*", "test", "_test*", "_xx*", "xx*", "*_test.*", "sitecustomize.py"),
    *("_pyrepl", "curses", "_curses*", "readline*", "pydoc*", "doctest.py", "pdb.py", "turtle*"),
    *("dbm", "_dbm*", "sqlite3", "_sqlite3*", "unittest", "venv", "wsgiref", "xml*", "zoneinfo"),
    # OpenSSL would read the guest's configuration. hashlib has its own code for every hash.
    *("_ssl*", "ssl.py", "_hashlib*"),
)
# Without these, the guest's locale, time zone and account files would be opened.
_ENVIRONMENT = {"LC_ALL": "C", "TZ": "UTC0", "TZDIR": RUNTIME_MOUNT, "HOME": RUNTIME_MOUNT}
_START = "from keiki.guest.main import main; main()"


def ensure_runtime(cache: Cache, package: Path = PACKAGE) -> Runtime:
    """A runtime for the agent's source as it now lies in `package`."""
    python = cache.ensure(
        "python",
        (_REVISION, debian.TESTING, _PACKAGES, _UNUSED),
        lambda root: _build_python(root, cache),
    )
    files = [package / "__init__.py", *sorted(package.glob("guest/**/*.py"))]
    sources = {str(file.relative_to(package)): file.read_bytes() for file in files}
    digest = fingerprint(python.label, sources, _ENVIRONMENT, _START)

    def build(root: Path) -> str:
        _add_agent(root, python, sources)
        return digest

    argv = (*_interpreter(RUNTIME_MOUNT), "-c", _START)
    return Runtime(cache.ensure("runtime", digest, build).root, digest, argv, _ENVIRONMENT)


def guest_program(module: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command line and environment that run a module of `keiki.guest` in any sandbox."""
    return (*_interpreter(RUNTIME_MOUNT), "-m", f"keiki.guest.{module}"), _ENVIRONMENT


def _interpreter(root: str | Path) -> tuple[str, ...]:
    loader = (f"{root}/lib/ld.so", "--inhibit-cache", "--library-path", f"{root}/lib")
    return (*loader, f"{root}/bin/python3", "-I", "-S", "-B", "-X", "utf8")


def _build_python(root: Path, cache: Cache) -> str:
    full = root.with_name("full")
    debian.extract(full, _PACKAGES, lambda step: cache.progress(f"python: {step}"))
    program = (full / "usr/bin/python3").resolve()
    library = root / "lib" / program.name
    shutil.copytree(
        full / "usr/lib" / program.name,
        library,
        ignore=shutil.ignore_patterns(*_UNUSED),
        ignore_dangling_symlinks=True,
    )
    (root / "bin").mkdir()
    shutil.copy(program, root / "bin/python3")
    _copy_libraries(full, [program, *library.glob("lib-dynload/*.so")], root / "lib")
    shutil.rmtree(full)

    _compile(root, library, "-b")
    for source in list(library.rglob("*.py")):
        source.unlink()
    digest = hashlib.sha256()
    for file in sorted(path for path in root.rglob("*") if path.is_file()):
        digest.update(os.fsencode(file.relative_to(root)) + file.read_bytes())
    return digest.hexdigest()


def _copy_libraries(full: Path, programs: list[Path], target: Path) -> None:
    loader = next(full.glob("usr/lib/*-linux-*/ld-*.so.*"))
    for program in programs:
        listing = debian.output(
            loader, "--inhibit-cache", "--library-path", loader.parent, "--list", program
        )
        for name in re.findall(r"^\s*(lib\S+) =>", listing, re.MULTILINE):
            shutil.copy(loader.parent / name, target / name)
    # No option keeps the loader from injecting the libraries that the guest's image lists here.
    code = loader.read_bytes().replace(b"/etc/ld.so.preload\0", b"/.keiki/no-preload\0")
    (target / "ld.so").write_bytes(code)
    (target / "ld.so").chmod(0o755)


def _add_agent(root: Path, python: Entry, sources: dict[str, bytes]) -> None:
    shutil.copytree(python.root, root, copy_function=os.link)
    package = next(root.glob("lib/python3.*")) / "keiki"
    for name, source in sources.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(source)
    _compile(root, package)
    debian.output("chmod", "-R", "a+rX,go-w", root)


def _compile(root: Path, folder: Path, *options: str) -> None:
    seen_by_guest = f"{RUNTIME_MOUNT}/{folder.relative_to(root)}"
    compileall = ("-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", *options)
    debian.output(*_interpreter(root), *compileall, "-d", seen_by_guest, folder)
