"""One conversation with a `criu swrk` worker."""

import re
from collections.abc import Awaitable, Callable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import MESSAGES
from keiki.engine.container.zygote import Worker
from keiki.errors import EngineError

LOG_FILE = "criu.log"
Hook = Callable[[int], Awaitable[None]]
"""Called at one of CRIU's stages, with the guest's host pid where CRIU gives it."""

_NOTIFY = 6
_LOG_WARNINGS = 2
_IGNORE_CGROUPS = 0
_GO_ON = MESSAGES["Request"](type=_NOTIFY, notify_success=True).SerializeToString()
_GIVE_UP = MESSAGES["Request"](type=_NOTIFY, notify_success=False).SerializeToString()
_LOGGED_ERROR = re.compile(r"Error \([^)]*\): (.*)")
# What CRIU tries at its start, and does well without.
_HARMLESS = re.compile("RLIMIT_NOFILE|Unable to create tun")


class Operation(IntEnum):
    DUMP = 1
    RESTORE = 2


class CriuFailedError(EngineError):
    """CRIU gave up and tidied after itself. `errors` are the lines of its log that say why."""

    def __init__(self, errors: list[str]) -> None:
        super().__init__("; ".join(errors[:3]) or "CRIU failed and logged no cause")
        self.errors = errors


class CriuDiedError(EngineError):
    """CRIU ended without an answer, and so without tidying."""


async def converse(
    worker: Worker, operation: Operation, work: Path, hooks: Mapping[str, Hook], **options: Any
) -> None:
    """Run CRIU to its end. A hook that raises makes CRIU unwind, and is then raised again."""
    failure: Exception | None = None
    with linux.opened(work, 0) as work_fd:
        message = _request(operation, work_fd, options)
        while True:
            try:
                worker.channel.send(message)
                data = await worker.receive()
            except ConnectionError:
                data = b""
            if not data:
                raise failure or CriuDiedError(f"CRIU died: {CriuFailedError(_errors(work))}")
            response = MESSAGES["Response"].FromString(data)
            if response.type != _NOTIFY:
                break
            message = _GO_ON
            if hook := hooks.get(response.notify.script):
                try:
                    await hook(response.notify.pid)
                except Exception as error:
                    failure, message = error, _GIVE_UP
    if failure:
        raise failure
    if not response.success:
        raise CriuFailedError(_errors(work))


def _request(operation: Operation, work_fd: int, options: Mapping[str, Any]) -> bytes:
    opts = MESSAGES["Options"](
        images_dir_fd=-1,
        work_dir_fd=work_fd,
        log_file=LOG_FILE,
        log_level=_LOG_WARNINGS,
        notify_scripts=True,
        tcp_established=True,
        file_locks=True,
        manage_cgroups_mode=_IGNORE_CGROUPS,
        empty_ns=linux.CLONE_NEWNET,
        **options,
    )
    request: bytes = MESSAGES["Request"](type=operation, opts=opts).SerializeToString()
    return request


def _errors(work: Path) -> list[str]:
    try:
        with (work / LOG_FILE).open(errors="replace") as log:
            text = log.read(1 << 20)
    except FileNotFoundError:
        return []
    return [line[:300] for line in _LOGGED_ERROR.findall(text) if not _HARMLESS.search(line)]
