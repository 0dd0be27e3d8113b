"""The shape that each of the agent's answers must have, and the errors that it may name."""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import Field, TypeAdapter

from keiki.core.agent import errors
from keiki.core.agent.types import (
    Count,
    Entry,
    Exit,
    FileEvent,
    Pid,
    ProcessInfo,
    ServiceStatus,
    Unpacked,
)
from keiki.errors import InvalidError, KeikiError

Item = TypeVar("Item")
Problems = Annotated[list[str], Field(max_length=16)]

_ERRORS: dict[str, type[KeikiError]] = {
    "disk_full": errors.DiskFullError,
    "input_closed": errors.InputClosedError,
    "invalid": InvalidError,
    "limit": errors.GuestLimitError,
    "no_service": errors.NoServiceError,
    "overrun": errors.OverrunError,
    "path": errors.PathError,
    "path_exists": errors.PathExistsError,
    "path_not_found": errors.PathNotFoundError,
    "process_not_found": errors.ProcessNotFoundError,
    "start": errors.StartError,
    "unknown_user": errors.UnknownUserError,
    "watcher_not_found": errors.WatcherNotFoundError,
}


def refusal(code: str, message: str) -> KeikiError:
    return _ERRORS.get(code, errors.AgentError)(message[:8192])


@dataclass
class Adopted:
    version: int
    problems: Problems
    trusted: str
    service_seq: Count | None
    """Where the service's log stands, if there is a service."""


@dataclass
class Subscribed:
    pid: Pid
    offset: Count
    exit_delivered: bool


@dataclass
class Opened:
    entry: Entry
    done: bool


@dataclass
class Page(Generic[Item]):
    items: list[Item]
    done: bool


@dataclass
class LogPage:
    records: Annotated[
        list[tuple[Literal["stdout", "stderr"], Count, Count]], Field(max_length=8192)
    ]
    """Channel, time and size. Their bytes follow each other in the body."""
    first_seq: Count
    next_seq: Count
    dropped_records: Count
    dropped_bytes: Count


FAILURE_REPLY = TypeAdapter(tuple[str, str])
NOTHING: TypeAdapter[None] = TypeAdapter(None)
FLAG = TypeAdapter(bool)
TEXT = TypeAdapter(str)
PROBLEMS: TypeAdapter[list[str]] = TypeAdapter(Problems)
ADOPTED = TypeAdapter(Adopted)
SUBSCRIBED = TypeAdapter(Subscribed)
EXIT = TypeAdapter(Exit)
MAYBE_EXIT: TypeAdapter[Exit | None] = TypeAdapter(Exit | None)
PROCESSES = TypeAdapter(Page[ProcessInfo])
OPENED = TypeAdapter(Opened)
ENTRY = TypeAdapter(Entry)
ENTRIES = TypeAdapter(Page[Entry])
UNPACKED = TypeAdapter(Unpacked)
EVENTS: TypeAdapter[list[FileEvent]] = TypeAdapter(
    Annotated[list[FileEvent], Field(min_length=1, max_length=256)]
)
EVENT_PAGE = TypeAdapter(Page[FileEvent])
SERVICE_STATUS = TypeAdapter(ServiceStatus)
LOG_PAGE = TypeAdapter(LogPage)
