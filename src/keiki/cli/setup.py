import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from keiki.cli.options import DEFAULT_DATA_DIR, DataDir
from keiki.errors import HostError, NotFoundError
from keiki.images import Cache, Images, interpreter, prepare


def setup(*, code_interpreter: bool = False, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Fetch CRIU and build the base root file system, unless the cache has them already.

    Parameters
    ----------
    code_interpreter
        Also build code-interpreter-v1 in the data folder, which its first use would wait for.
    """
    require_root()
    images = _build_interpreter(data_dir.resolve()) if code_interpreter else prepare_aloud()
    print(f"Ready: CRIU {images.criu.version}, and the base root at {images.base_root}")


def _build_interpreter(data_dir: Path) -> Images:
    import asyncio

    from keiki.cli import control, daemon
    from keiki.cli.serve import make_folder
    from keiki.core import Settings

    images = daemon.prepare_process()
    interpreter.ensure_packages(Cache(progress=print))

    async def without_a_server() -> None:
        async with daemon.open_core(
            make_folder(data_dir), Settings(on_stop="keep"), images
        ) as core:
            await core.build_interpreter()

    try:
        control.ask(data_dir, "build-interpreter")
    except NotFoundError:
        asyncio.run(without_a_server())
    print(f"Built code-interpreter-v1 in {data_dir}")
    return images


def require_root() -> None:
    if os.geteuid() != 0:
        raise HostError(
            "Keiki needs root to make namespaces, mounts and cgroups.", hint="Run it with sudo."
        )


def prepare_aloud(base_packages: Sequence[str] = ()) -> Images:
    started = time.monotonic()

    def show(step: str) -> None:
        sys.stderr.write(f"[{time.monotonic() - started:3.0f} s] {step}\n")

    # KeyboardInterrupt would wait for the builds. They die with us, and the cache stays sound.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return prepare(progress=show, base_packages=base_packages)
    finally:
        signal.signal(signal.SIGINT, previous)
