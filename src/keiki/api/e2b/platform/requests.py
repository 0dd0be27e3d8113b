"""What the platform API takes. Unknown fields are ignored, as E2B ignores them."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
)
from pydantic.alias_generators import to_camel

from keiki.api.e2b.platform.network import NetworkConfig
from keiki.core import CopySpec
from keiki.core.limits import MAX_FORK_COUNT, MAX_TIMEOUT_SECONDS
from keiki.errors import InvalidError

# Some clients append the sandbox's client ID.
_SANDBOX_ID = re.compile(r"([a-z0-9]{1,64})(?:-[a-z0-9]{1,64})?")


def _bare_id(text: str) -> str:
    match = _SANDBOX_ID.fullmatch(text)
    if match is None:
        raise InvalidError("Invalid sandbox ID")
    return match[1]


def _metadata_filter(text: str) -> dict[str, str]:
    """The filter is a form inside the query, and clients quote its names and values once more."""
    pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True)
    return {unquote(name): unquote(value) for name, value in pairs}


_CommaSeparated = BeforeValidator(lambda text: text.split(","))

SandboxId = Annotated[
    str,
    AfterValidator(_bare_id),
    WithJsonSchema({"type": "string", "pattern": f"^{_SANDBOX_ID.pattern}$"}),
]
Seconds = Annotated[int, Field(ge=0, le=MAX_TIMEOUT_SECONDS)]
Retention = Annotated[int, Field(ge=3600, le=100 * 366 * 24 * 3600)]
UnixTime = Annotated[int, Field(ge=0, lt=2**63)]
PageSize = Annotated[int, Field(ge=1, le=1000)]
LogLevel = Literal["debug", "info", "warn", "error"]


class Input(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Sized(Input):
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")


class AutoResume(Input):
    enabled: bool = False


class SandboxVolumeMount(Input):
    name: str
    path: str


class NewSandbox(Sized):
    template_id: str = Field(alias="templateID", min_length=1, max_length=512, examples=["base"])
    timeout: Seconds = 15
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    paused_retention_seconds: Retention | None = None
    network: NetworkConfig | None = None
    iam: dict[str, Any] | None = None
    volume_mounts: list[SandboxVolumeMount] | None = None


class NewSandboxV2(NewSandbox):
    timeout: Seconds = 300


class CopyRequest(Input):
    env_vars: dict[str, str] | None = None
    metadata: dict[str, str] | None = None

    def spec(self, common: "CopyRequest", *, egress: bool) -> CopySpec:
        return CopySpec(
            (common.env_vars or {}) | (self.env_vars or {}),
            (common.metadata or {}) | (self.metadata or {}),
            egress,
        )


class SandboxForkRequest(CopyRequest):
    timeout: Seconds = 15
    count: int = Field(1, ge=1, le=MAX_FORK_COUNT)
    copies: list[CopyRequest] | None = Field(None, min_length=1, max_length=MAX_FORK_COUNT)
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")

    def specs(self) -> list[CopySpec]:
        copies = self.copies or [CopyRequest()] * self.count
        if "count" in self.model_fields_set and self.count != len(copies):
            raise InvalidError(f"count is {self.count}, but copies has {len(copies)} entries")
        return [copy.spec(self, egress=self.allow_internet_access is not False) for copy in copies]


class ConnectSandbox(Sized):
    timeout: Seconds = 300
    memory: bool = True


class ResumeSandbox(ConnectSandbox):
    timeout: Seconds = 15
    auto_pause: bool | None = None


class TimeoutRequest(Input):
    timeout: Seconds


class RetentionRequest(Input):
    paused_retention_seconds: Retention | None


class RefreshRequest(Input):
    duration: Seconds = 15


class PauseRequest(Input):
    memory: bool = True


class SnapshotRequest(Input):
    name: str | None = None
    memory: bool = True
    ttl: Annotated[int | None, Field(ge=1, lt=1 << 31, description="Seconds to keep it.")] = None


class RunningQuery(Input):
    metadata: Annotated[
        dict[str, str] | None, BeforeValidator(_metadata_filter, json_schema_input_type=str)
    ] = None


class PageQuery(Input):
    limit: PageSize = 100
    next_token: str | None = None


class SandboxQuery(RunningQuery, PageQuery):
    state: Annotated[list[Literal["running", "paused"]], _CommaSeparated] = []
    order: Literal["asc", "desc"] = "desc"
    started_after: AwareDatetime | None = None
    template: str | None = None


class SnapshotQuery(PageQuery):
    sandbox_id: SandboxId | None = Field(None, alias="sandboxID")
    name: str | None = None


class MetricsQuery(Input):
    start: UnixTime | None = None
    end: UnixTime | None = None


class LatestMetricsQuery(BaseModel):
    sandbox_ids: Annotated[list[SandboxId], Field(max_length=100), _CommaSeparated]


class LogQuery(Input):
    start: UnixTime | None = Field(None, description="Milliseconds")
    limit: PageSize = 1000


class LogQueryV2(Input):
    cursor: UnixTime | None = Field(None, description="Milliseconds")
    limit: PageSize = 1000
    direction: Literal["forward", "backward"] = "forward"
    level: LogLevel = Field("debug", description="The lowest level to show")
    search: str = ""
