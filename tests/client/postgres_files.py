"""PostgreSQL's own files, as a tar to unpack over the base root, for tests that have no network."""

import shutil

from keiki.images import Cache, debian, ensure_root

OPTIONS = ["--variant=extract", "--include=postgresql-15"]
UNUSED = ("libLLVM", "libz3", "llvmjit", "bitcode")


def ensure():
    """Downloads the first time, so that call must come before the tests lose their network."""
    cache = Cache(progress=print)

    def build(root):
        base, full = ensure_root(cache).root, root.with_name("full")
        debian.bootstrap(debian.STABLE, full, OPTIONS, lambda step: print(f"postgres: {step}"))
        libraries = (path.relative_to(full) for path in full.glob("usr/lib/*-linux-*/lib*.so*"))
        names = [name for name in libraries if not (base / name).exists()]
        root.mkdir()
        debian.output(
            *("tar", "--create", f"--file={root}/files.tar", f"--directory={full}"),
            *(f"--exclude={name}*" for name in UNUSED),
            *("usr/lib/postgresql", "usr/share/postgresql", *names),
        )
        shutil.rmtree(full)
        return ""

    return cache.ensure("postgres", (debian.STABLE, OPTIONS, UNUSED), build).root / "files.tar"
