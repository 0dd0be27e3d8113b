"""Which sandbox a request is for, and whether it may enter."""

import time
from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import BasicAuth, web
from pydantic import BaseModel, TypeAdapter

from keiki.api.common import CORE, parse_text
from keiki.api.e2b.envd import signatures
from keiki.api.e2b.envd.errors import find_token
from keiki.api.ingress import named_sandbox as named_sandbox
from keiki.core import Core, Operation, Principal, Sandbox
from keiki.core.agent import Agent
from keiki.errors import InvalidError, UnauthenticatedError


class FileQuery(BaseModel):
    path: str = ""
    username: str = ""
    signature: str | None = None
    signature_expiration: int | None = None


_FILE_QUERY = TypeAdapter(FileQuery)


@dataclass(slots=True)
class Visit:
    """A request that a sandbox has let in."""

    request: web.Request
    core: Core
    caller: Principal
    sandbox: Sandbox
    agent: Agent
    user: str | None
    """None is the sandbox's default user."""


async def _enter(
    request: web.Request, sandbox_id: str | None, token: str | None, user: str | None
) -> Visit:
    if sandbox_id is None:
        raise InvalidError("the E2b-Sandbox-Id header is missing")
    core = request.app[CORE]
    caller, sandbox, agent = await core.enter(sandbox_id, token, Operation.EXEC)
    return Visit(request, core, caller, sandbox, agent, user or None)


async def by_token(request: web.Request) -> Visit:
    """The Unix user is the name in Basic authentication."""
    user = None
    if (header := request.headers.get("Authorization", "")).lower().startswith("basic "):
        try:
            user = BasicAuth.decode(header, encoding="utf-8").login
        except ValueError:
            raise UnauthenticatedError("the Authorization header is not valid Basic") from None
    return await _enter(request, named_sandbox(request), find_token(request), user)


async def by_token_or_signature(request: web.Request) -> Visit:
    """A signed URL on the shared origin names no sandbox, so its signature has to find one."""
    sandbox_id, token = named_sandbox(request), find_token(request)
    # With a repeated name, one value could be signed and another used.
    if len(request.query) != len(set(request.query)):
        raise InvalidError("the query gives a parameter more than once")
    try:
        unquote(request.rel_url.raw_query_string, errors="strict")
    except UnicodeDecodeError:
        raise InvalidError("the query is not UTF-8 once its %-escapes are decoded") from None
    query = parse_text(dict(request.query), _FILE_QUERY, "query")
    if token is None:
        if (signature := query.signature) is None:
            raise UnauthenticatedError("give the X-Access-Token header or a signature")
        operation: signatures.Operation = "write" if request.method == "POST" else "read"
        grant = signatures.Grant(query.path, operation, query.username, query.signature_expiration)
        sandbox_id, token = request.app[CORE].find_token(
            lambda candidate: grant.signed_by(candidate, signature), sandbox_id
        )
        if grant.expiration is not None and grant.expiration < int(time.time()):
            raise UnauthenticatedError("signature is already expired")
    return await _enter(request, sandbox_id, token, query.username)
