"""What differs between the listeners."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aiohttp import web
from pydantic import BaseModel

from keiki.api.common.problems import Problem


@dataclass(frozen=True)
class Dialect:
    title: str
    version: str
    """Of the upstream API that it follows."""
    find_key: Callable[[web.Request], str | None]
    security_schemes: Mapping[str, Mapping[str, str]]
    """OpenAPI's account of where `find_key` looks."""
    error_model: type[BaseModel]
    render_error: Callable[[Problem], web.Response]
    """Words any failure, from an unknown route to a bug. The listener adds `Problem.headers`."""
    sends_nulls: bool = False
    """Whether replies leave out the fields that were not set, rather than those that are None."""


def bearer_token(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return (token.strip() or None) if scheme.lower() == "bearer" else None


def json_response(model: BaseModel, status: int) -> web.Response:
    text = model.model_dump_json(by_alias=True, exclude_none=True)
    return web.Response(status=status, body=text.encode(), content_type="application/json")
