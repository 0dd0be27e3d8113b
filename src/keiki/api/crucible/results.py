"""How a command or a service ended, as crucible tells it."""

import signal
from typing import Self

from pydantic import BaseModel

from keiki.core.agent import Exit, ResourceUsage

_MAX_ERROR_LENGTH = 4096  # Even fully escaped, it fits in one frame.
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


def signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number) or f"signal {number}"


class ExecResult(BaseModel):
    exit_code: int
    duration_ms: int
    signal: str | None = None
    timed_out: bool | None = None
    oom_killed: bool | None = None
    error: str | None = None
    usage: ResourceUsage | None = None

    @classmethod
    def of(cls, ending: Exit) -> Self:
        return cls(
            exit_code=ending.code,
            duration_ms=ending.duration_ms,
            signal=signal_name(ending.signal) if ending.signal else None,
            timed_out=ending.timed_out or None,
            oom_killed=ending.oom_killed or None,
            usage=ending.usage,
        )

    @classmethod
    def failure(cls, message: str) -> Self:
        return cls(exit_code=-1, duration_ms=0, error=message[:_MAX_ERROR_LENGTH])
