"""The one supervised service that a sandbox may have."""

import base64
import signal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from keiki.api.common import Call, RouteTable
from keiki.api.crucible.dialect import SandboxId
from keiki.api.crucible.fields import Argv, ByteLimit, Environment, Offset, working_directory
from keiki.api.crucible.results import ExecResult, signal_name
from keiki.core import Operation, agent
from keiki.core.limits import MAX_TIMEOUT_SECONDS

routes = RouteTable()

_PATH = "/sandboxes/{id}/service"
_ERRORS = (404, 409, 503)
_MAX_LOG_BUFFER_BYTES = 16 << 20
_MAX_LOG_READ_BYTES = 1 << 20


def _check_signal(name: str) -> str:
    if name and name not in signal.Signals.__members__:
        raise ValueError(f"{name[:100]!r} is not a signal's name, such as SIGTERM")
    return name


Grace = Annotated[int, Field(ge=0, le=MAX_TIMEOUT_SECONDS)]


class RestartPolicy(BaseModel):
    policy: Literal["never", "on-failure", "always", ""] | None = None
    max_retries: Offset | None = None

    @model_validator(mode="after")
    def _retry_failures_only(self) -> Self:
        if self.max_retries and self.policy != "on-failure":
            raise ValueError("max_retries goes with the policy on-failure only")
        return self


class ServiceSpec(BaseModel):
    cmd: Argv
    env: Environment | None = None
    env_exact: bool | None = None
    cwd: str | None = None
    user: Annotated[str, Field(pattern="^([^:]+(:[^:]+)?)?$")] | None = None
    stop_signal: Annotated[str, AfterValidator(_check_signal)] | None = None
    stop_grace_s: Grace | None = None
    log_buffer_bytes: Annotated[int, Field(ge=0, le=_MAX_LOG_BUFFER_BYTES)] | None = None
    restart: RestartPolicy | None = None

    def for_agent(self, extra_env: dict[str, str] | None = None) -> agent.ServiceSpec:
        restart = self.restart or RestartPolicy()
        return agent.ServiceSpec(
            self.cmd,
            env=(self.env or {}) | (extra_env or {}),
            env_exact=bool(self.env_exact),
            cwd=working_directory(self.cwd),
            user=self.user or None,
            stop_signal=signal.Signals[self.stop_signal or "SIGTERM"].value,
            stop_grace=self.stop_grace_s or agent.ServiceSpec.stop_grace,
            log_buffer_bytes=self.log_buffer_bytes or agent.ServiceSpec.log_buffer_bytes,
            restart=restart.policy or "never",
            max_retries=restart.max_retries or 0,
        )

    @classmethod
    def of(cls, spec: agent.ServiceSpec) -> Self:
        return cls(
            cmd=list(spec.argv),
            env=dict(spec.env) or None,
            env_exact=spec.env_exact or None,
            cwd=None if spec.cwd == working_directory(None) else spec.cwd,
            user=spec.user,
            stop_signal=signal_name(spec.stop_signal),
            stop_grace_s=int(spec.stop_grace),
            log_buffer_bytes=spec.log_buffer_bytes,
            restart=RestartPolicy(policy=spec.restart, max_retries=spec.max_retries or None),
        )


class ServiceStatus(BaseModel):
    state: Literal["idle", "running", "stopping", "backing_off", "stopped", "failed"]
    pid: int | None = None
    started_at_unix_ms: int | None = None
    uptime_ms: int | None = None
    restarts: int | None = None
    spec: ServiceSpec | None = None
    last_exit: ExecResult | None = None
    last_exit_requested: bool | None = None
    last_exit_at_unix_ms: int | None = None
    live_rss_bytes: int | None = None
    live_peak_rss_bytes: int | None = None
    log_first_seq: int | None = None
    log_next_seq: int | None = None
    log_dropped_bytes: int | None = None

    @classmethod
    def of(cls, status: agent.ServiceStatus) -> Self:
        return cls(
            state=status.state,
            pid=status.pid,
            started_at_unix_ms=status.started_at_ms,
            uptime_ms=status.uptime_ms or None,
            restarts=status.restarts or None,
            spec=ServiceSpec.of(status.spec) if status.spec else None,
            last_exit=_last_exit(status),
            last_exit_requested=status.last_exit_requested or None,
            last_exit_at_unix_ms=status.last_exit_at_ms,
            live_rss_bytes=status.rss_bytes or None,
            live_peak_rss_bytes=status.peak_rss_bytes or None,
            log_first_seq=status.log_first_seq or None,
            log_next_seq=status.log_next_seq or None,
            log_dropped_bytes=status.log_dropped_bytes or None,
        )


def _last_exit(status: agent.ServiceStatus) -> ExecResult | None:
    if status.last_exit is None:
        return ExecResult.failure(status.last_error) if status.last_error else None
    result = ExecResult.of(status.last_exit)
    if status.last_exit.signal:
        result.exit_code = 128 + status.last_exit.signal
    return result


class StopRequest(BaseModel):
    grace_s: Grace | None = Field(None, description="Seconds until SIGKILL. 0 is the spec's.")


class ServiceLogsQuery(BaseModel):
    from_seq: Offset = 0
    max_bytes: ByteLimit = 256 << 10


class ServiceLogRecord(BaseModel):
    seq: int
    stream: Literal["stdout", "stderr"]
    unix_ms: int
    data: str = Field(description="Base64.")


class ServiceLogs(BaseModel):
    records: list[ServiceLogRecord]
    next_seq: int
    first_seq: int
    dropped_records: int | None = None
    dropped_bytes: int | None = None


async def _agent(call: Call, sandbox_id: str, operation: Operation = Operation.EXEC) -> agent.Agent:
    _, guest = await call.core.agent(call.caller, sandbox_id, operation)
    return guest


@routes.add("PUT", _PATH, verb=Operation.EXEC, errors=_ERRORS)
async def configure_service(call: Call, sandbox_id: SandboxId, body: ServiceSpec) -> ServiceStatus:
    """Set the service's spec. A running service is relaunched, and any other stays stopped."""
    guest = await _agent(call, sandbox_id)
    return ServiceStatus.of(await guest.configure_service(body.for_agent()))


@routes.add("GET", _PATH, verb=Operation.READ, errors=_ERRORS)
async def get_service(call: Call, sandbox_id: SandboxId) -> ServiceStatus:
    """Show the service's state."""
    guest = await _agent(call, sandbox_id, Operation.READ)
    return ServiceStatus.of(await guest.service_status())


@routes.add("POST", f"{_PATH}/start", verb=Operation.EXEC, errors=_ERRORS)
async def start_service(call: Call, sandbox_id: SandboxId) -> ServiceStatus:
    """Start the service, unless it is running."""
    guest = await _agent(call, sandbox_id)
    return ServiceStatus.of(await guest.start_service())


@routes.add("POST", f"{_PATH}/restart", verb=Operation.EXEC, errors=_ERRORS)
async def restart_service(call: Call, sandbox_id: SandboxId) -> ServiceStatus:
    """Stop the service if it is running, and start it."""
    guest = await _agent(call, sandbox_id)
    return ServiceStatus.of(await guest.restart_service())


@routes.add("POST", f"{_PATH}/stop", verb=Operation.EXEC, errors=_ERRORS)
async def stop_service(call: Call, sandbox_id: SandboxId, body: StopRequest) -> ServiceStatus:
    """Signal the service to stop, without waiting for it."""
    guest = await _agent(call, sandbox_id)
    return ServiceStatus.of(await guest.stop_service(body.grace_s or None))


@routes.add("GET", f"{_PATH}/logs", verb=Operation.READ, errors=_ERRORS)
async def read_service_logs(
    call: Call, sandbox_id: SandboxId, query: ServiceLogsQuery
) -> ServiceLogs:
    """Read the service's recent output, which lives in the sandbox and which forks inherit."""
    guest = await _agent(call, sandbox_id, Operation.READ)
    logs = await guest.service_logs(query.from_seq, min(query.max_bytes, _MAX_LOG_READ_BYTES))
    records = [
        ServiceLogRecord(
            seq=each.seq,
            stream=each.channel,
            unix_ms=each.unix_ms,
            data=base64.b64encode(each.data).decode(),
        )
        for each in logs.records
    ]
    return ServiceLogs(
        records=records,
        next_seq=logs.next_seq,
        first_seq=logs.first_seq,
        dropped_records=logs.dropped_records or None,
        dropped_bytes=logs.dropped_bytes or None,
    )
