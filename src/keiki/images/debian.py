"""Debian trees made by mmdebstrap, through the host's mirror and checked against Debian's keys."""

import os
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from keiki.errors import HostError
from keiki.images.cache import Progress

STABLE = "bookworm"
TESTING = "forky"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_STAGES = ("I: downloading", "I: extracting", "I: installing")
_HOST_APT_SETTINGS = (
    "Acquire::http",
    "Acquire::https",
    "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
    "Acquire::ForceIPv4",
    "Acquire::ForceIPv6",
)


def output(*argv: str | Path) -> str:
    """What a program prints, or a HostError with its complaint."""
    done = subprocess.run(argv, capture_output=True, text=True, umask=0o022, check=False)
    if done.returncode:
        raise HostError(f"{Path(argv[0]).name} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def bootstrap(
    suite: str,
    root: Path,
    options: Sequence[str],
    progress: Progress,
    *,
    security: bool = False,
    keyring: Path = KEYRING,
) -> None:
    """Run mmdebstrap. `root` keeps the apt settings used, which may hold a proxy's password."""
    if os.geteuid() != 0:
        raise HostError("Only root can build a root file system.", hint="Run it with sudo.")
    if not shutil.which("mmdebstrap") or not keyring.exists():
        raise HostError(
            "mmdebstrap or Debian's signing keys are not installed.",
            hint="apt-get install mmdebstrap debian-archive-keyring",
        )
    with tempfile.NamedTemporaryFile("w") as settings:
        settings.write(_apt_settings())
        settings.flush()
        # The namespaces take the build's mounts and processes with them, however we end.
        confine = [
            "setpriv",
            "--pdeathsig=KILL",
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]
        build = ["mmdebstrap", "--verbose", "--mode=root", f"--keyring={keyring}"]
        target = ["--format=directory", suite, str(root), *_sources(suite, security)]
        _follow([*confine, *build, f"--aptopt={settings.name}", *options, *target], progress)
    root.chmod(0o755)


def extract(root: Path, packages: Sequence[str], progress: Progress) -> None:
    """Unpack packages of Debian testing and their dependencies, running none of their scripts."""
    # Ubuntu never updates its copy of Debian's keys, so it may not know testing's. It does know
    # those of an older release, whose own copy is kept current.
    keys = root.with_name("keys")
    bootstrap(STABLE, keys, _only("debian-archive-keyring"), lambda _: None)
    # Unless it is given all of the host's keys too, mmdebstrap uses only those.
    keyring = keys / "all.gpg"
    keyring.write_bytes(KEYRING.read_bytes() + (keys / KEYRING.relative_to("/")).read_bytes())
    bootstrap(TESTING, root, _only(*packages), progress, keyring=keyring)
    shutil.rmtree(keys)
    for name in ("etc/apt", "dev", "var", "usr/share/doc", "usr/share/locale", "usr/share/man"):
        shutil.rmtree(root / name, ignore_errors=True)


def _only(*packages: str) -> list[str]:
    return ["--variant=extract", f"--include={','.join(packages)}"]


def _follow(argv: list[str], progress: Progress) -> None:
    tail: deque[str] = deque(maxlen=25)
    unpacked = 0
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        umask=0o022,
    ) as process:
        assert process.stdout
        for line in process.stdout:
            tail.append(line)
            if line.startswith(_STAGES):
                progress(line[3:].rstrip(".\n"))
            elif line.startswith("Unpacking ") and (unpacked := unpacked + 1) % 100 == 0:
                progress(f"unpacked {unpacked} packages")
    if process.returncode:
        raise HostError(
            f"mmdebstrap failed:\n{''.join(tail).rstrip()}",
            hint="Check that `apt-get update` works and debian-archive-keyring is up to date, "
            f"or set KEIKI_DEBIAN_MIRROR to a mirror that carries {STABLE} and {TESTING}.",
        )


def _apt_settings() -> str:
    lines = [
        'Acquire::Retries "3";',
        'Dir::Etc::netrc "/etc/apt/auth.conf";',
        'Dir::Etc::netrcparts "/etc/apt/auth.conf.d";',
    ]
    if bundle := os.environ.get("SSL_CERT_FILE"):
        lines.append(f'Acquire::https::CaInfo "{bundle}";')
    return "\n".join([*lines, output("apt-config", "dump", "--no-empty", *_HOST_APT_SETTINGS)])


def _sources(suite: str, security: bool) -> list[str]:
    """Empty when the host has no Debian mirror, which leaves the choice to mmdebstrap."""
    mirror = os.environ.get("KEIKI_DEBIAN_MIRROR") or _host_mirror("Debian")
    if not mirror:
        return []
    sources = [f"deb {mirror} {suite} main"]
    if security and (updates := _host_mirror("Debian-Security")):
        sources.append(f"deb {updates} {suite}-security main")
    return sources


def _host_mirror(label: str) -> str | None:
    query = ("--format", "$(REPO_URI)", "Origin: Debian", f"Label: {label}")
    return next(iter(output("apt-get", "indextargets", *query).split()), None)
