import asyncio
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from keiki.cli import daemon
from keiki.cli.host_checks import CHECKS
from keiki.core import Core, Operation, SandboxSpec, Settings
from keiki.core.agent import Command
from keiki.errors import HostError, KeikiError
from keiki.images import Images
from keiki.network import namespaces

HEAP_MIB = 64
COPIES = 3

_FIELDS = (b"Anonymous:", b"Private_Dirty:")
_HOLD_HEAP = f"""
import os, signal
heap = os.urandom({HEAP_MIB} << 20)
print(flush=True)
signal.pause()
"""


def doctor() -> None:
    """Check that this host can run sandboxes, and that forks share memory, by forking one."""
    # A list, so that one failure does not hide the next.
    results = [_report(name, check) for name, check in CHECKS.items()]
    if not all(results):
        sys.exit("CRIU and forking were not tried. Fix the above and run this again.")
    images = daemon.prepare_process()
    namespaces.enter_new()  # The trial makes its link and its rules where nobody else is.
    _report("CRIU", lambda: f"{images.criu.version} in {images.criu.root}")
    if not _report("Fork", lambda: asyncio.run(_try_fork(images))):
        sys.exit(1)


def _report(name: str, check: Callable[[], str]) -> bool:
    console = Console(soft_wrap=True)
    try:
        found = check()
    except KeikiError as error:
        console.print(Text.assemble(("FAIL", "bold red"), f"  {name}: {error.message}"))
        if error.hint:
            console.print(Text(f"      Fix: {error.hint}"))
        return False
    console.print(Text.assemble(("ok", "green"), f"    {name}: {found}"))
    return True


async def _try_fork(images: Images) -> str:
    with tempfile.TemporaryDirectory(prefix="keiki-doctor-", dir="/var/tmp") as folder:
        try:
            async with daemon.open_core(Path(folder), Settings(no_auth=True), images) as core:
                shared = await _least_shared_mib(core)
        except KeikiError as error:
            check = f"chroot {images.criu.root} {images.criu.program} check"
            error.hint = error.hint or (
                f"With /proc mounted there, `{check}` names what the kernel lacks. "
                "KEIKI_CRIU_ROOT selects another CRIU."
            )
            raise
    if shared < HEAP_MIB:
        raise HostError(
            f"Forks work, but a copy shares only {shared:.0f} MiB of a {HEAP_MIB} MiB heap.",
            hint=f"Keiki cannot share memory through CRIU {images.criu.version}. "
            "Set KEIKI_CRIU_ROOT to a root file system with CRIU 4.2.1.",
        )
    return f"{COPIES} copies of a process with a {HEAP_MIB} MiB heap share {shared:.0f} MiB each"


async def _least_shared_mib(core: Core) -> float:
    caller = core.authenticate(None)
    source = await core.create(caller, SandboxSpec())
    _, agent = await core.agent(caller, source.id, Operation.EXEC)
    async with await agent.start(Command(["python3", "-c", _HOLD_HEAP])) as process:
        await anext(process)

    shared = []
    for copy in await core.fork(caller, source.id, count=COPIES, timeout=None):
        if isinstance(copy, KeikiError):
            raise copy
        _, agent = await core.agent(caller, copy.id, Operation.EXEC)
        report = await agent.run(Command(["cat", f"/proc/{process.pid}/smaps_rollup"]))
        words = report.stdout.split()
        if b"Private_Dirty:" not in words:
            raise HostError(f"The process did not survive the fork: {report.stderr!r}")
        anonymous, private = (int(words[words.index(key) + 1]) for key in _FIELDS)
        shared.append((anonymous - private) / 1024)
    return min(shared)
