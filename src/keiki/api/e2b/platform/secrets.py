"""Secrets. No route returns a value."""

from contextlib import suppress
from datetime import datetime

from typing_extensions import TypedDict

from keiki.api.common import Call, Reply, RouteTable
from keiki.api.e2b.platform.requests import Input, PageQuery
from keiki.api.e2b.platform.views import page_headers
from keiki.api.e2b.wire import moment
from keiki.core import Operation
from keiki.core.secrets.keeper import Secret
from keiki.core.secrets.placeholders import is_randomized
from keiki.errors import ForbiddenError

routes = RouteTable()

_ONE = "/secrets/{secretID}"


class SecretUpdate(Input):
    value: str
    metadata: dict[str, str] | None = None


class NewSecret(SecretUpdate):
    name: str
    randomized_placeholder: bool = False


class SecretQuery(Input):
    include_placeholder: bool = True


class _Placeholder(TypedDict, total=False):
    placeholder: str


class SecretView(_Placeholder):
    secretID: str
    name: str
    currentVersion: int
    metadata: dict[str, str]
    createdAt: datetime
    updatedAt: datetime
    randomizedPlaceholder: bool


@routes.add("POST", "/secrets", verb=Operation.SECRET, status=201, errors=(409,))
async def create_secret(call: Call, body: NewSecret) -> SecretView:
    """Store a value for network rules to use."""
    secret = await call.core.secrets.create(
        call.caller,
        body.name,
        body.value,
        body.metadata or {},
        randomized=body.randomized_placeholder,
    )
    return _with_placeholder(call, secret)


@routes.add("GET", "/secrets", verb=Operation.READ)
async def list_secrets(call: Call, query: PageQuery) -> Reply[list[SecretView]]:
    """One page of the team's secrets, newest first."""
    page = call.core.secrets.page(call.caller, limit=query.limit, token=query.next_token)
    views = [_with_placeholder(call, secret) for secret in page.items]
    return Reply(views, headers=page_headers(page.next_token))


@routes.add("GET", _ONE, verb=Operation.READ, errors=(404,))
async def get_secret(call: Call, reference: str, query: SecretQuery) -> SecretView:
    """A secret, by ID or name."""
    secret = call.core.secrets.get(call.caller, reference)
    return _with_placeholder(call, secret) if query.include_placeholder else _view(secret)


@routes.add("POST", _ONE, verb=Operation.SECRET, errors=(404,))
async def update_secret(call: Call, reference: str, body: SecretUpdate) -> SecretView:
    """Replace its value, for running sandboxes too."""
    return _view(await call.core.secrets.update(call.caller, reference, body.value, body.metadata))


@routes.add("DELETE", _ONE, verb=Operation.SECRET, status=204, errors=(404,))
async def delete_secret(call: Call, reference: str) -> None:
    """Delete it. Requests whose rule still names it are refused."""
    await call.core.secrets.delete(call.caller, reference)


def _view(secret: Secret) -> SecretView:
    return {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": dict(secret.metadata),
        "createdAt": moment(secret.created_at),
        "updatedAt": moment(secret.updated_at),
        "randomizedPlaceholder": is_randomized(secret.placeholder),
    }


def _with_placeholder(call: Call, secret: Secret) -> SecretView:
    view = _view(secret)
    with suppress(ForbiddenError):
        call.caller.require(Operation.SECRET)
        view["placeholder"] = secret.placeholder
    return view
