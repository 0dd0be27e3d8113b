"""A sandbox as the platform API shows it."""

from datetime import UTC, datetime
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from keiki import core
from keiki.api.common import Call
from keiki.api.e2b.platform import network
from keiki.api.e2b.wire import ENVD_VERSION, moment

_CLIENT_ID = "keiki"
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class _Identified(TypedDict):
    templateID: str
    sandboxID: str
    clientID: str
    envdVersion: str
    cpuCount: int
    memoryMB: int
    alias: NotRequired[str]


class _Guarded(TypedDict, total=False):
    trafficAccessToken: str


class Sandbox(_Identified, _Guarded):
    envdAccessToken: str


class ListedSandbox(_Identified):
    startedAt: datetime
    endAt: datetime
    diskSizeMB: int
    state: Literal["running", "paused"]
    metadata: dict[str, str]
    volumeMounts: list[dict[Literal["name", "path"], str]]
    pausedRetentionSeconds: int | None
    expiresAt: datetime | None


class SandboxLifecycle(TypedDict):
    autoResume: bool
    onTimeout: Literal["kill", "pause"]


class _Occasional(TypedDict, total=False):
    allowInternetAccess: bool
    pauseMode: Literal["full", "filesystem"]


class SandboxDetail(ListedSandbox, _Occasional):
    envdAccessToken: str
    lifecycle: SandboxLifecycle
    network: network.NetworkView


def _identified(sandbox: core.Sandbox) -> _Identified:
    view: _Identified = {
        "templateID": sandbox.template_id,
        "sandboxID": sandbox.id,
        "clientID": _CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.resources.cpus,
        "memoryMB": sandbox.resources.memory_mib,
    }
    if sandbox.alias is not None:
        view["alias"] = sandbox.alias
    return view


def connectable(call: Call, sandbox: core.Sandbox) -> Sandbox:
    token = call.core.access_token(call.caller, sandbox)
    guarded: _Guarded = {}
    if not sandbox.network.ingress.public:
        guarded["trafficAccessToken"] = sandbox.traffic_token
    return {**_identified(sandbox), **guarded, "envdAccessToken": token}


def listed(sandbox: core.Sandbox) -> ListedSandbox:
    retention = sandbox.lifecycle.paused_retention
    return {
        **_identified(sandbox),
        "startedAt": moment(sandbox.started_at),
        "endAt": _NEVER if sandbox.end_at is None else moment(sandbox.end_at),
        "diskSizeMB": sandbox.resources.disk_mib,
        "state": "paused" if sandbox.state.listed_as is core.State.PAUSED else "running",
        "metadata": dict(sandbox.metadata),
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in sandbox.mounts],
        "pausedRetentionSeconds": None if retention is None else int(retention),
        "expiresAt": None if sandbox.delete_at is None else moment(sandbox.delete_at),
    }


def detailed(call: Call, sandbox: core.Sandbox) -> SandboxDetail:
    occasional: _Occasional = {}
    if not sandbox.network.full_egress:
        occasional["allowInternetAccess"] = False
    if sandbox.state is core.State.PAUSED:
        occasional["pauseMode"] = "full" if sandbox.paused_with_memory else "filesystem"
    lifecycle = sandbox.lifecycle
    return {
        **listed(sandbox),
        **occasional,
        "envdAccessToken": call.core.access_token(call.caller, sandbox),
        "network": network.view(sandbox.network),
        "lifecycle": {"autoResume": lifecycle.auto_resume, "onTimeout": lifecycle.on_timeout},
    }


def page_headers(next_token: str | None) -> dict[str, str]:
    return {} if next_token is None else {"X-Next-Token": next_token}
