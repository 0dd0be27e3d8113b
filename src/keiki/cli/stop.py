from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from keiki.cli import control
from keiki.cli.options import DEFAULT_DATA_DIR, DataDir
from keiki.errors import InvalidError, NotFoundError

_Switch = Annotated[bool, Parameter(negative=())]
_OUTCOMES = {"keep": "left running", "pause": "parked", "kill": "killed"}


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
    try:
        count = control.ask(data_dir, f"stop {fate}", until_exit=True)
    except NotFoundError:
        if fate == "keep" or not (data_dir / "pool").is_dir():
            raise
        count = _without_a_server(data_dir.resolve(), fate)
    print(f"Stopped. Sandboxes {_OUTCOMES[fate]}: {count}")


def _without_a_server(data_dir: Path, fate: Literal["pause", "kill"]) -> int:
    """A server that has already gone may have left sandboxes running."""
    import asyncio

    from keiki.cli import daemon
    from keiki.core import Settings

    images = daemon.prepare_process()

    async def visit() -> int:
        async with daemon.open_core(data_dir, Settings(on_stop="keep"), images) as core:
            return await core.prepare_to_stop(fate)

    return asyncio.run(visit())
