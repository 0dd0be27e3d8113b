"""Routes about the server and the caller."""

from typing import Any, Literal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from keiki.api.common import Access, Call, RouteTable
from keiki.core import Operation

routes = RouteTable()


class Health(BaseModel):
    status: Literal["ok"]


class Whoami(BaseModel):
    scoped: bool
    policy: dict[str, Any] | None = None


class ProfilesResponse(BaseModel):
    profiles: list[str]


@routes.add("GET", "/healthz", verb=Access.PUBLIC)
async def healthz(request: web.Request) -> Health:
    """Say that the server is up."""
    return Health(status="ok")


@routes.add("GET", "/whoami", verb=Access.ANY_KEY)
async def whoami(call: Call) -> Whoami:
    """Show the policy of the caller's key."""
    policy = call.caller.policy
    if policy is None:
        return Whoami(scoped=False)
    return Whoami(scoped=True, policy=policy.model_dump(mode="json", exclude_defaults=True))


@routes.add("GET", "/profiles", verb=Operation.READ)
async def list_profiles(call: Call) -> ProfilesResponse:
    """List the names that a create's `profile` takes."""
    return ProfilesResponse(profiles=sorted(each.id for each in call.core.templates(call.caller)))


@routes.add("GET", "/metrics", verb=Operation.READ, produces="text/plain")
async def metrics(call: Call) -> web.Response:
    """Give the server's metrics in Prometheus's text format."""
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
