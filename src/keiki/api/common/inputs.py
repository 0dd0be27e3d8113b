"""Turns a request's JSON, query and path into checked values, or an error naming the cause."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from aiohttp import web
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from keiki.api.common.body import body_chunks
from keiki.errors import InvalidError

T = TypeVar("T")

MAX_JSON_BYTES = 1 << 20
MAX_JSON_DEPTH = 32
_MAX_FAULTS_SHOWN = 5
_MAX_NAME_SHOWN = 80


async def read_json(
    request: web.Request, adapter: TypeAdapter[T], *, limit: int = MAX_JSON_BYTES
) -> T:
    """The request's body, whatever its Content-Type. An empty body counts as `{}`."""
    chunks = []
    size = 0
    if (request.content_length or 0) <= limit:
        async for chunk in body_chunks(request):
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                break
        else:
            return parse_json(b"".join(chunks), adapter)
    raise InvalidError(f"the request body is larger than the limit of {limit} bytes")


def parse_json(data: bytes, adapter: TypeAdapter[T]) -> T:
    """Validate without coercion: `"3"` and `true` are not integers."""
    data = data.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    with _explained("request body"):
        # Most bodies are cleared by these three scans and so are parsed only once.
        if b"\\u0000" in data or data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
            _check_tree(_load(data), ())
        try:
            return adapter.validate_json(data, strict=True)
        except ValidationError:
            _load(data)
            raise


def parse_text(value: object, adapter: TypeAdapter[T], source: str) -> T:
    """Validate a path parameter, or a dictionary of query parameters, which arrive as text."""
    _check_tree(value, ())
    with _explained(source):
        return adapter.validate_python(value)


def _load(data: bytes) -> Any:
    try:
        data.decode()
        return from_json(data, allow_inf_nan=False)
    except UnicodeDecodeError as error:
        raise InvalidError(f"the request body is not UTF-8 at byte {error.start}") from None
    except ValueError as error:
        cause = str(error)
        if "recursion limit" in cause:
            raise _too_deep() from None
        if "hex escape" in cause:
            cause = f"a \\u escape is a lone surrogate ({cause})"
        raise InvalidError(f"the request body is not valid JSON: {cause}") from None


def _too_deep() -> InvalidError:
    return InvalidError(f"the request body is nested more than {MAX_JSON_DEPTH} levels deep")


def _check_tree(value: object, location: tuple[int | str, ...]) -> None:
    if isinstance(value, str):
        if "\0" in value:
            raise InvalidError(f"{_show(location) or 'the request'} contains a NUL character")
    elif isinstance(value, dict | list):
        if len(location) >= MAX_JSON_DEPTH:
            raise _too_deep()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_tree(key, location)
            _check_tree(item, (*location, key))


def _show(location: tuple[int | str, ...]) -> str:
    return ".".join(str(part)[:_MAX_NAME_SHOWN] for part in location)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = [
            f"{_show(fault['loc'])}: {fault['msg'].removeprefix('Value error, ')}".lstrip(": ")
            for fault in error.errors(include_url=False, include_input=False)[:_MAX_FAULTS_SHOWN]
        ]
        raise InvalidError(f"invalid {source}: {'; '.join(faults)}") from None
