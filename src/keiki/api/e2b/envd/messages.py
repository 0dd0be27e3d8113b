"""envd's messages, by protobuf's JSON rules: either spelling of a name, and bytes as base64."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

Uint32 = Annotated[int, Field(ge=0, lt=2**32)]


class Message(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, val_json_bytes="base64"
    )


class Empty(Message):
    pass


class TerminalSize(Message):
    cols: int = Field(default=0, ge=0, lt=2**16)
    rows: int = Field(default=0, ge=0, lt=2**16)


class Pty(Message):
    size: TerminalSize = TerminalSize()


class ProcessConfig(Message):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class StartRequest(Message):
    process: ProcessConfig
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool | None = None


class ProcessSelector(Message):
    pid: Uint32 | None = None
    tag: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.pid is None) == (self.tag is None):
            raise ValueError("give exactly one of pid and tag")
        return self

    @property
    def key(self) -> int | str:
        return self.tag if self.tag is not None else self.pid or 0


class ProcessRequest(Message):
    process: ProcessSelector


class UpdateRequest(ProcessRequest):
    pty: Pty | None = None


class ProcessInput(Message):
    stdin: bytes | None = None
    pty: bytes | None = None


class SendInputRequest(ProcessRequest):
    input: ProcessInput


class InputData(Message):
    input: ProcessInput


class StreamInputRequest(Message):
    start: ProcessRequest | None = None
    data: InputData | None = None
    keepalive: Empty | None = None


class SendSignalRequest(ProcessRequest):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", "SIGNAL_SIGINT", 9, 15]


class ProcessInfo(Message):
    config: ProcessConfig
    pid: int
    tag: str | None = None


class ProcessList(Message):
    processes: list[ProcessInfo]


class PathRequest(Message):
    path: str = ""


class RemoveRequest(Message):
    path: str = Field(min_length=1)
    """An empty path means the home folder, which nobody should lose to an unset variable."""


class MoveRequest(Message):
    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


class ListDirRequest(PathRequest):
    depth: Uint32 = 0


class WatchRequest(PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class WatcherId(Message):
    watcher_id: str


FileType = Literal[
    "FILE_TYPE_UNSPECIFIED", "FILE_TYPE_FILE", "FILE_TYPE_DIRECTORY", "FILE_TYPE_SYMLINK"
]


class EntryInfo(Message):
    name: str
    type: FileType
    path: str
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modified_time: datetime
    symlink_target: str | None = None
    is_symlink: bool | None = None
    metadata: dict[str, str]


class EntryResponse(Message):
    entry: EntryInfo


class ListDirResponse(Message):
    entries: list[EntryInfo]


class FilesystemEvent(Message):
    name: str
    type: str
    entry: EntryInfo | None = None


class WatcherEvents(Message):
    events: list[FilesystemEvent]
