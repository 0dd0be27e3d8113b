import os
import signal
import sys
import time
from collections.abc import Sequence

from keiki.errors import HostError
from keiki.images import Cache, Images, interpreter, prepare


def setup(*, code_interpreter: bool = False) -> None:
    """Fetch CRIU and build the base root file system, unless the cache has them already.

    Parameters
    ----------
    code_interpreter
        Also fetch the packages of code-interpreter-v1, which its first use would wait for.
    """
    require_root()
    images = prepare_aloud()
    if code_interpreter:
        interpreter.ensure_packages(Cache(progress=print))
    print(f"Ready: CRIU {images.criu.version}, and the base root at {images.base_root}")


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
