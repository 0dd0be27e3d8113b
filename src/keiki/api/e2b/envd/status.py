"""envd's reports on its sandbox."""

from aiohttp import web
from pydantic import BaseModel

from keiki.api.common import CORE, Access, RouteTable
from keiki.api.e2b.envd import errors
from keiki.api.e2b.envd.access import Visit, by_token, named_sandbox
from keiki.api.e2b.wire import MIB

routes = RouteTable(errors.HTTP)


class Metrics(BaseModel):
    ts: int
    cpu_count: int
    cpu_used_pct: float
    mem_total: int
    mem_used: int
    mem_cache: int
    mem_total_mib: int
    mem_used_mib: int
    disk_used: int
    disk_total: int


@routes.add("GET", "/health", verb=Access.PUBLIC, status=204, errors=(502, 503))
async def check_health(request: web.Request) -> None:
    """Whether the sandbox is running, or the server if none is named. It needs no token."""
    if sandbox_id := named_sandbox(request):
        await request.app[CORE].probe(sandbox_id, errors.find_token(request))


@routes.add("GET", "/envs", verb=Access.PUBLIC, admit=by_token, errors=(502, 503))
async def get_environment(visit: Visit) -> dict[str, str]:
    """The variables that the sandbox gives every command."""
    return visit.sandbox.guest_env


@routes.add("GET", "/metrics", verb=Access.PUBLIC, admit=by_token, errors=(502, 503))
async def get_usage(visit: Visit) -> Metrics:
    """The sandbox's newest sample."""
    sample = (await visit.core.samples(visit.caller, visit.sandbox.id))[-1]
    size = visit.sandbox.resources
    return Metrics(
        ts=int(sample.time),
        cpu_count=size.cpus,
        cpu_used_pct=sample.cpu_percent,
        mem_total=size.memory_mib * MIB,
        mem_used=sample.memory_bytes,
        mem_cache=sample.cache_bytes,
        mem_total_mib=size.memory_mib,
        mem_used_mib=sample.memory_bytes // MIB,
        disk_used=sample.disk_bytes,
        disk_total=size.disk_mib * MIB,
    )
