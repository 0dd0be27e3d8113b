"""A sandbox's life: create, fork, list, connect, pause and kill."""

import time
from dataclasses import replace

from typing_extensions import TypedDict

from keiki.api.common import Call, Reply, RouteTable, problem_of
from keiki.api.e2b.platform import network, requests, views
from keiki.api.e2b.platform.errors import error_of
from keiki.api.e2b.platform.requests import SandboxId
from keiki.api.e2b.platform.unsupported import unsupported
from keiki.api.e2b.wire import Error
from keiki.core import Lifecycle, Operation, Sandbox, SandboxFilter, SandboxSpec, State
from keiki.core.mounts import VolumeMount
from keiki.errors import CapacityError, ConflictError, EngineError, KeikiError
from keiki.network import Ingress

routes = RouteTable()

_ONE = "/sandboxes/{sandboxID}"
_START_ERRORS = (404, 409, 501, 503)


class SandboxForkResult(TypedDict, total=False):
    sandbox: views.Sandbox
    error: Error


@routes.add("POST", "/v2/sandboxes", verb=Operation.CREATE, status=201, errors=_START_ERRORS)
async def create_sandbox_v2(call: Call, body: requests.NewSandboxV2) -> views.Sandbox:
    """Start a sandbox from `base` or a snapshot. A repeated Idempotency-Key starts no other."""
    return await create_sandbox(call, body)


@routes.add("POST", "/sandboxes", verb=Operation.CREATE, status=201, errors=_START_ERRORS)
async def create_sandbox(call: Call, body: requests.NewSandbox) -> views.Sandbox:
    """Start a sandbox, by default for 15 seconds."""
    if any((body.iam or {}).values()):
        raise unsupported("Workload identity tokens")
    spec = SandboxSpec(
        template=body.template_id,
        timeout=body.timeout,
        metadata=body.metadata or {},
        env=body.env_vars or {},
        cpus=body.cpu_count,
        memory_mib=body.memory_mb,
        mounts=tuple(VolumeMount(name=m.name, path=m.path) for m in body.volume_mounts or ()),
        lifecycle=Lifecycle(
            on_timeout="pause" if body.auto_pause else "kill",
            pause_memory=body.auto_pause_memory is not False,
            auto_resume=body.auto_resume is not None and body.auto_resume.enabled,
            paused_retention=body.paused_retention_seconds,
        ),
        network=network.at_create(body.network, body.allow_internet_access),
    )
    key = call.request.headers.get("Idempotency-Key") or None
    sandbox = await call.core.create(call.caller, spec, idempotency_key=key)
    return views.connectable(call, sandbox)


@routes.add("POST", f"{_ONE}/fork", verb=Operation.FORK, status=201, errors=(404, 409, 503))
async def fork_sandbox(
    call: Call, sandbox_id: SandboxId, body: requests.SandboxForkRequest
) -> Reply[list[SandboxForkResult]]:
    """Snapshot the sandbox once and start `count` copies, each of which may fail alone.

    Any status but 201 means that no copy exists. Server-Timing has the phases.
    """
    specs, times = body.specs(), [time.perf_counter()]
    try:
        outcomes = await call.core.fork(
            call.caller,
            sandbox_id,
            count=len(specs),
            timeout=body.timeout,
            specs=specs,
            on_captured=lambda: times.append(time.perf_counter()),
        )
    except CapacityError as error:
        busy = f"Sandbox '{sandbox_id}' cannot be forked right now because its node is busy"
        raise CapacityError(f"{busy}, please retry: {error.message}", hint=error.hint) from error
    except EngineError as error:
        raise EngineError(f"Error forking sandbox: {error.message}", hint=error.hint) from error
    began, captured, ended = times[0], times[-1], time.perf_counter()
    phases = {"capture": captured - began, "restore": ended - captured, "total": ended - began}
    timing = ", ".join(f"{name};dur={seconds * 1000:.1f}" for name, seconds in phases.items())
    results = [_fork_result(call, outcome) for outcome in outcomes]
    return Reply(results, headers={"Server-Timing": timing})


def _fork_result(call: Call, outcome: Sandbox | KeikiError) -> SandboxForkResult:
    if isinstance(outcome, KeikiError):
        problem = problem_of(outcome, call.request)
        return {"error": error_of(problem, failure_code="sandbox_create_failed")}
    return {"sandbox": views.connectable(call, outcome)}


@routes.add("GET", "/v2/sandboxes", verb=Operation.READ)
async def list_sandboxes(
    call: Call, query: requests.SandboxQuery
) -> Reply[list[views.ListedSandbox]]:
    """One page of running and paused sandboxes. X-Next-Token leads to the next."""
    since = query.started_after
    where = SandboxFilter(
        states=frozenset(map(State, query.state)),
        metadata=query.metadata or {},
        template=query.template,
        # A sandbox's own `startedAt`, rounded to microseconds, must still find it.
        started_after=since.timestamp() - 1e-6 if since else None,
    )
    page = call.core.list_sandboxes(
        call.caller,
        where,
        newest_first=query.order == "desc",
        limit=query.limit,
        token=query.next_token,
    )
    headers = views.page_headers(page.next_token)
    if not where.states or State.RUNNING in where.states:
        running = replace(where, states=frozenset({State.RUNNING}))
        headers["X-Total-Running"] = str(len(call.core.list_sandboxes(call.caller, running).items))
    return Reply(list(map(views.listed, page.items)), headers=headers)


@routes.add("GET", "/sandboxes", verb=Operation.READ)
async def list_running(call: Call, query: requests.RunningQuery) -> list[views.ListedSandbox]:
    """Every running sandbox."""
    where = SandboxFilter(states=frozenset({State.RUNNING}), metadata=query.metadata or {})
    return list(map(views.listed, call.core.list_sandboxes(call.caller, where).items))


@routes.add("GET", _ONE, verb=Operation.READ, errors=(404,))
async def get_sandbox(call: Call, sandbox_id: SandboxId) -> views.SandboxDetail:
    """A running or paused sandbox."""
    return views.detailed(call, call.core.get(call.caller, sandbox_id))


@routes.add("DELETE", _ONE, verb=Operation.DELETE, status=204, errors=(404,))
async def kill_sandbox(call: Call, sandbox_id: SandboxId) -> None:
    """Kill a running or paused sandbox. Its copies and snapshots stay."""
    await call.core.kill(call.caller, sandbox_id)


@routes.add("POST", f"{_ONE}/timeout", verb=Operation.CREATE, status=204, errors=(404, 409))
async def set_timeout(call: Call, sandbox_id: SandboxId, body: requests.TimeoutRequest) -> None:
    """Expire `timeout` seconds from now, even if that is sooner than before."""
    call.core.set_timeout(call.caller, sandbox_id, body.timeout)


@routes.add("POST", f"{_ONE}/refreshes", verb=Operation.CREATE, status=204, errors=(404, 409))
async def refresh(call: Call, sandbox_id: SandboxId, body: requests.RefreshRequest) -> None:
    """Keep the sandbox for at least `duration` more seconds, and at least 15."""
    call.core.set_timeout(call.caller, sandbox_id, max(body.duration, 15), extend_only=True)


@routes.add("POST", f"{_ONE}/pause", verb=Operation.SNAPSHOT, status=204, errors=(404, 409, 503))
async def pause_sandbox(call: Call, sandbox_id: SandboxId, body: requests.PauseRequest) -> None:
    """Store the sandbox and stop it. Without `memory` it boots afresh when resumed."""
    await call.core.pause(call.caller, sandbox_id, memory=body.memory)


@routes.add("PUT", f"{_ONE}/paused-retention", verb=Operation.DELETE, status=204, errors=(404, 409))
async def set_retention(call: Call, sandbox_id: SandboxId, body: requests.RetentionRequest) -> None:
    """Delete the sandbox once it has been paused for this long. Null keeps it for ever."""
    await call.core.set_paused_retention(call.caller, sandbox_id, body.paused_retention_seconds)


@routes.add("POST", f"{_ONE}/connect", verb=Operation.EXEC, status=(200, 201), errors=_START_ERRORS)
@routes.add(
    "POST", f"/v2{_ONE}/connect", verb=Operation.EXEC, status=(200, 201), errors=_START_ERRORS
)
async def connect_sandbox(
    call: Call, sandbox_id: SandboxId, body: requests.ConnectSandbox
) -> Reply[views.Sandbox]:
    """Resume a paused sandbox (201), or extend the life of a running one (200)."""
    if body.cpu_count is not None or body.memory_mb is not None:
        size = call.core.get(call.caller, sandbox_id).resources
        if body.cpu_count not in (None, size.cpus) or body.memory_mb not in (None, size.memory_mib):
            raise unsupported("Changes to a sandbox's size")
    sandbox, resumed = await call.core.connect(
        call.caller, sandbox_id, timeout=body.timeout, memory=body.memory
    )
    return Reply(views.connectable(call, sandbox), status=201 if resumed else 200)


@routes.add("POST", f"{_ONE}/resume", verb=Operation.CREATE, status=201, errors=_START_ERRORS)
async def resume_sandbox(
    call: Call, sandbox_id: SandboxId, body: requests.ResumeSandbox
) -> views.Sandbox:
    """As connect, but a running sandbox is a conflict."""
    sandbox = call.core.get(call.caller, sandbox_id)
    if sandbox.state is State.RUNNING:
        raise ConflictError(f"Sandbox '{sandbox_id}' is already running")
    if body.auto_pause not in (None, sandbox.lifecycle.on_timeout == "pause"):
        raise unsupported("Changes to a sandbox's autoPause")
    return (await connect_sandbox(call, sandbox_id, body)).value


@routes.add("PUT", f"{_ONE}/network", verb=Operation.CREATE, status=204, errors=(404, 409, 501))
async def replace_network(call: Call, sandbox_id: SandboxId, body: network.NetworkUpdate) -> None:
    """Replace a running sandbox's egress policy. Connections that it forbids are cut."""
    policy = body.policy(body.allow_internet_access, Ingress())
    await call.core.set_network(call.caller, sandbox_id, policy)
