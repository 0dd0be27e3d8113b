"""Pieces that several requests share.

crucible's clients spell an absent field as null, zero or an empty string, so requests take all
three, and replies leave such fields out.
"""

import posixpath
from typing import Annotated

from pydantic import AfterValidator, Field

from keiki.core.limits import MAX_TIMEOUT_SECONDS

MAX_OFFSET = 2**63 - 1
OCTET_STREAM = "application/octet-stream"


def _check_program(argv: list[str]) -> list[str]:
    if not argv[0]:
        raise ValueError("the program's name is empty")
    return argv


def _check_names(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not name or "=" in name:
            raise ValueError(f"{name[:100]!r} is empty or holds '=', so it cannot name a variable")
    return env


Argv = Annotated[list[str], Field(min_length=1), AfterValidator(_check_program)]
Environment = Annotated[dict[str, str], AfterValidator(_check_names)]
Timeout = Annotated[int, Field(le=MAX_TIMEOUT_SECONDS, description="Seconds. 0 or less is none.")]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
ByteLimit = Annotated[int, Field(ge=1, le=MAX_OFFSET)]

GUEST_USER = "root"
GUEST_WORKDIR = "/"


def positive(number: int | None) -> int | None:
    return number if number and number > 0 else None


def working_directory(cwd: str | None) -> str:
    return posixpath.join(GUEST_WORKDIR, cwd) if cwd else GUEST_WORKDIR
