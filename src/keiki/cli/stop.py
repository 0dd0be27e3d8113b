import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from keiki.cli import control
from keiki.cli.options import DEFAULT_DATA_DIR, DataDir
from keiki.errors import ConflictError, InvalidError, NotFoundError

_Switch = Annotated[bool, Parameter(negative=())]
_OUTCOMES = {"keep": "left running", "pause": "parked", "kill": "killed"}
_RETRY_SECONDS = 0.2


def stop(
    *, pause: _Switch = False, kill: _Switch = False, data_dir: DataDir = DEFAULT_DATA_DIR
) -> None:
    """Stop the server, and wait until it has. Sandboxes run on, and the next server adopts them.

    Parameters
    ----------
    pause
        Park every running sandbox on disk first, as for a reboot. Each wakes when it is next used.
    kill
        Kill every running sandbox. Paused ones and snapshots stay.
    """
    if pause and kill:
        raise InvalidError("Give --pause or --kill, not both.")
    fate: Literal["keep", "pause", "kill"] = "pause" if pause else "kill" if kill else "keep"
    count = _ask(data_dir, fate)
    if count is None:
        assert fate != "keep"
        count = _without_a_server(data_dir.resolve(), fate)
    print(f"Stopped. Sandboxes {_OUTCOMES[fate]}: {count}")


def _ask(data_dir: Path, fate: str) -> int | None:
    """None if no server is ready, and yet sandboxes may be running that need to be dealt with."""
    try:
        return int(control.ask(data_dir, f"stop {fate}", until_exit=True))
    except NotFoundError:
        if fate == "keep" or not (data_dir / "pool").is_dir():
            raise
        return None


def _without_a_server(data_dir: Path, fate: Literal["pause", "kill"]) -> int:
    """A server that has already gone may have left sandboxes running."""
    import asyncio

    from keiki.cli import daemon
    from keiki.core import Core, Settings
    from keiki.engine.container.engine import ContainerEngine
    from keiki.images import Cache, ensure_criu, ensure_runtime

    daemon.become_daemon()
    criu, runtime = ensure_criu(cache := Cache()), ensure_runtime(cache)

    async def visit() -> int:
        # With no base root: which packages the server's has is not known, and a build is slow.
        engine = ContainerEngine(data_dir, criu, runtime)
        async with Core.open(engine, data_dir, Settings(on_stop="keep"), None) as core:
            return await core.prepare_to_stop(fate)

    # To give up would lose every sandbox to a reboot that comes just after a restart.
    waiting = False
    while True:
        try:
            return asyncio.run(visit())
        except ConflictError:
            if not waiting:
                print("Waiting for a server that is starting or stopping.", file=sys.stderr)
            waiting = True
        time.sleep(_RETRY_SECONDS)
        if (count := _ask(data_dir, fate)) is not None:
            return count
