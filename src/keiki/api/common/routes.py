"""The route table. A handler's annotations say what it takes and gives, once, for all uses."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from aiohttp import web
from pydantic import TypeAdapter

from keiki.api.common.dialect import Dialect
from keiki.api.common.inputs import MAX_JSON_BYTES
from keiki.core import Core, Operation, Principal

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Admit = Callable[[web.Request], Awaitable[object]]
"""Checks a public route's own credentials. Its result is the handler's first argument."""

PATH_PARAMETER = re.compile(r"\{(\w+)(?::([^}]+))?\}")
"""`{name}` is one segment; `{name:.*}` gives a pattern of its own."""


class Access(Enum):
    """What a route that has no policy verb asks of its caller."""

    PUBLIC = auto()
    """No API key. Its handler gets the bare request, and so has no caller to act as."""
    ANY_KEY = auto()


@dataclass(slots=True)
class Call:
    """A request that has passed the policy check."""

    core: Core
    caller: Principal
    request: web.Request


@dataclass(slots=True)
class Reply(Generic[T]):
    """A value with headers, or with one of the route's other statuses."""

    value: T
    status: int | None = None
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    verb: Operation | Access
    handler: Callable[..., Awaitable[Any]]
    statuses: tuple[int, ...]
    errors: Collection[int]
    consumes: str | None
    produces: str | None
    documented: bool
    admit: Admit | None
    max_body: int
    dialect: Dialect | None
    parameters: dict[str, TypeAdapter[Any]]
    query: TypeAdapter[Any] | None
    body: TypeAdapter[Any] | None
    reply: TypeAdapter[Any] | None


@dataclass
class RouteTable:
    dialect: Dialect | None = None
    """For routes whose credentials and errors differ from the rest of their listener's."""
    _routes: list[Route] = field(default_factory=list, init=False)

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes)

    def add(
        self,
        method: str,
        path: str,
        *,
        verb: Operation | Access,
        status: int | tuple[int, ...] = 200,
        errors: Collection[int] = (),
        consumes: str | None = None,
        produces: str | None = None,
        documented: bool = True,
        admit: Admit | None = None,
        max_body: int = MAX_JSON_BYTES,
    ) -> Callable[[Handler], Handler]:
        """Declare a route. Its handler's docstring describes it in the OpenAPI document.

        The handler takes a `Call` (the request, if the route is public), the path's parameters in
        order, and optionally `query` and `body`, which are checked in that order. It returns a
        value to send as JSON, None for no body, a `Reply` of either, or an aiohttp response of the
        media type `produces`. `consumes` is the media type of a body that it reads itself.

        The first `status` is the usual one. `errors` lists the statuses of failure beyond those
        that any route can give: 400, 401, 403, 429 and 500.
        """

        def declare(handler: Handler) -> Handler:
            hints = get_type_hints(handler, include_extras=True)
            arguments = list(inspect.signature(handler).parameters)[1:]
            names = [match[1] for match in PATH_PARAMETER.finditer(path)]
            positional = [hints[name] for name in arguments if name not in ("query", "body")]
            route = Route(
                method=method,
                path=path,
                verb=verb,
                handler=handler,
                statuses=status if isinstance(status, tuple) else (status,),
                errors=errors,
                consumes=consumes,
                produces=produces,
                documented=documented,
                admit=admit,
                max_body=max_body,
                dialect=self.dialect,
                parameters=dict(zip(names, map(TypeAdapter, positional), strict=True)),
                query=TypeAdapter(hints["query"]) if "query" in hints else None,
                body=TypeAdapter(hints["body"]) if "body" in hints else None,
                reply=_reply_adapter(hints["return"]),
            )
            self._routes.append(route)
            return handler

        return declare


def _reply_adapter(annotation: Any) -> TypeAdapter[Any] | None:
    if isinstance(annotation, UnionType) and get_args(annotation)[1:] == (web.Response,):
        annotation = get_args(annotation)[0]  # JSON, or else `produces`
    if get_origin(annotation) is Reply:
        (annotation,) = get_args(annotation)
    if annotation is type(None) or (
        inspect.isclass(annotation) and issubclass(annotation, web.StreamResponse)
    ):
        return None
    return TypeAdapter(annotation)
