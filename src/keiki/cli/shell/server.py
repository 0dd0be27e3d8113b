"""Finds the server, and sends it requests."""

import http.client
import json
import os
import ssl
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from keiki.cli.options import DEFAULT_DATA_DIR
from keiki.errors import ForbiddenError, InvalidError, KeikiError, NotFoundError

Query = Mapping[str, str | int | None]

_CONNECT_SECONDS = 10
_PAGE = 1000
_SET_VARIABLES = "Set the variables that `keiki env` prints on the server's host."


class RefusedError(KeikiError):
    """The server's own account of a failure. `code` is an HTTP status or a Connect code."""

    def __init__(self, code: int | str, message: str) -> None:
        super().__init__(message, hint=_SET_VARIABLES if code == 401 else None)
        self.code = code


@dataclass(frozen=True)
class Folder:
    path: Path
    on_command_line: bool


@dataclass(frozen=True)
class Server:
    url: str
    key: str = field(repr=False)
    authority_file: str | None = None
    patience: float | None = None
    """The seconds that a reply may stall. A fork of a large sandbox has no useful bound."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def with_headers(self, headers: Mapping[str, str]) -> "Server":
        return replace(self, headers={**self.headers, **headers})

    def call(self, method: str, path: str, body: object = None, query: Query | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        with self.open(method, path, content, query) as reply:
            return self._json(reply)

    def pages(self, path: str, query: Query | None = None) -> Iterator[Any]:
        token = None
        while True:
            page = {**(query or {}), "limit": _PAGE, "nextToken": token}
            with self.open("GET", path, query=page) as reply:
                items, token = self._json(reply), reply.headers["X-Next-Token"]
            yield from items
            if not token:
                return

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        content: bytes | Iterable[bytes] | None = None,
        query: Query | None = None,
        content_type: str = "application/json",
    ) -> Iterator[http.client.HTTPResponse]:
        """A reply whose status is one of success. Read it with `chunks`."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        target = f"{urlsplit(self.url).path}{path}?{urlencode(given, errors='surrogateescape')}"
        headers = {"X-API-Key": self.key, "Content-Type": content_type, **self.headers}
        with closing(self._connect()) as connection:
            with self._transport():
                # It may refuse an upload half way, and then its reply says why.
                with suppress(ConnectionError):
                    connection.request(method, target.removesuffix("?"), content, headers)
                reply = connection.getresponse()
            if reply.status >= 300:
                failure = self._json(reply)
                if not (isinstance(failure, dict) and "message" in failure):
                    raise self._stranger(reply)
                raise RefusedError(failure.get("code", reply.status), failure["message"])
            yield reply

    def chunks(self, reply: http.client.HTTPResponse) -> Iterator[bytes]:
        with self._transport():
            while chunk := reply.read1(1 << 20):
                yield chunk
            if reply.length:
                raise http.client.IncompleteRead(b"", reply.length)

    def _json(self, reply: http.client.HTTPResponse) -> Any:
        try:
            return json.loads(b"".join(self.chunks(reply)) or "null")
        except ValueError:
            raise self._stranger(reply) from None

    def _stranger(self, reply: http.client.HTTPResponse) -> KeikiError:
        message = f"{self.url} answered {reply.status} {reply.reason}, and not as Keiki does."
        return KeikiError(message, hint=_SET_VARIABLES)

    def _connect(self) -> http.client.HTTPConnection:
        url, wait = urlsplit(self.url), self.patience or _CONNECT_SECONDS
        try:
            if url.scheme == "https":
                trust = ssl.create_default_context(cafile=self.authority_file)
                connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                    url.netloc, timeout=wait, context=trust
                )
            else:
                connection = http.client.HTTPConnection(url.netloc, timeout=wait)
            connection.connect()
        except (OSError, http.client.InvalidURL) as error:
            hint = f"Start `keiki serve`. {_SET_VARIABLES}"
            raise KeikiError(f"Cannot reach {self.url}: {error}", hint=hint) from None
        connection.sock.settimeout(self.patience)
        return connection

    @contextmanager
    def _transport(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, TimeoutError, ssl.SSLError, http.client.HTTPException) as error:
            raise KeikiError(f"The connection to {self.url} broke: {error!r}") from None


def route(template: str, name: str) -> str:
    """`template` with `name` as one segment of the path."""
    if not name.strip():
        raise InvalidError("The ID is empty.")
    return template.format(quote(name.strip(), safe="", errors="surrogateescape"))


def find(folder: Folder | None, *, patience: float | None = None) -> Server:
    """Unlike the SDK, it never falls back on E2B's own service."""
    url, domain, key = (
        os.environ.get(f"E2B_{n}", "").strip() for n in ("API_URL", "DOMAIN", "API_KEY")
    )
    if (folder and folder.on_command_line) or not (url or domain):
        return replace(_local(folder.path if folder else DEFAULT_DATA_DIR), patience=patience)
    url = url.rstrip("/") or f"https://api.{domain}"
    if not url.lower().startswith(("http://", "https://")):
        raise InvalidError(
            f"E2B_API_URL is {url!r}, which is not an HTTP URL.", hint=_SET_VARIABLES
        )
    if not (key.isascii() and key.isprintable()):
        raise InvalidError("E2B_API_KEY has characters that no key has.", hint=_SET_VARIABLES)
    return Server(url, key, patience=patience)


def _local(data_dir: Path) -> Server:
    if sys.platform != "linux":
        raise NotFoundError("Neither E2B_API_URL nor E2B_DOMAIN is set.", hint=_SET_VARIABLES)
    from keiki.cli.address import find_server

    try:
        address = find_server(data_dir)
        key = (data_dir / "api-key").read_text("utf-8-sig", "replace").strip()
    except (ForbiddenError, PermissionError):
        message = f"E2B_API_URL is not set, and only root can read {data_dir}."
        raise ForbiddenError(message, hint='Run: eval "$(sudo keiki env)"') from None
    return Server(address.e2b_url, key, address.authority_file)
