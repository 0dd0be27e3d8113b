"""Sets headers on a guest's requests, as the server that it meant to reach.

The guest is hostile and the headers may be credentials. So they go only to the host that the rule
names, proven by its certificate, in requests that are parsed here and written anew.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache
from http import HTTPStatus
from ipaddress import ip_address
from pathlib import Path

import h11

from keiki.errors import KeikiError
from keiki.network.authority import Authority
from keiki.network.http_peer import Peer
from keiki.network.masking import Mask
from keiki.network.perimeter import is_public
from keiki.network.poster import client_context
from keiki.network.proxy import Flow

Headers = list[tuple[bytes, bytes]]
Rewrite = Callable[[Flow, Headers], tuple[Headers, Collection[bytes]]]
"""Gives a request's new headers, and the secret values that the guest must not be sent."""

_ECHOING_OR_TUNNELLING = (b"TRACE", b"TRACK", b"CONNECT")
_COMPRESSING = (b"accept-encoding", b"te", b"sec-websocket-extensions")
_KEPT_CERTIFICATES = 256
_CLOSE_SECONDS = 30


class _Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class HeaderSetter:
    def __init__(self, authority_file: Path, trusted_certificates: str, rewrite: Rewrite) -> None:
        self.authority = Authority(authority_file, "Keiki egress proxy")
        self._trusted_certificates = trusted_certificates
        self._rewrite = rewrite
        self._server_context = lru_cache(_KEPT_CERTIFICATES)(self.authority.server_context)

    @cached_property
    def _client_context(self) -> ssl.SSLContext:
        return client_context(self._trusted_certificates)

    async def serve(self, flow: Flow) -> None:
        tls = self._server_context((flow.host,)) if flow.tls else None
        try:
            guest = await Peer.of(flow.client.dup(), tls)
        except OSError:
            flow.report(
                f"a client gave up TLS to {flow.host}, which has header rules: "
                "it must speak HTTP/1.1 and trust the sandbox's certificate bundle"
            )
            raise
        session = _Session(flow, guest, self._client_context if flow.tls else None, self._rewrite)
        try:
            await _first_of(session.run(), asyncio.shield(guest.writer.wait_closed()))
        finally:
            guest.abort()
            session.hang_up()


class _Session:
    def __init__(
        self, flow: Flow, guest: Peer, tls: ssl.SSLContext | None, rewrite: Rewrite
    ) -> None:
        self._flow = flow
        self._guest = guest
        self._tls = tls
        self._rewrite = rewrite
        self._server: Peer | None = None

    async def run(self) -> None:
        try:
            while isinstance(request := await self._next_request(), h11.Request):
                await self._exchange(request)
                if not self._guest.reusable:
                    break
                self._guest.http.start_next_cycle()
        except _Refusal as refusal:
            await self._refuse(refusal)
        self._guest.writer.close()
        async with asyncio.timeout(_CLOSE_SECONDS):
            await self._guest.writer.wait_closed()

    def hang_up(self) -> None:
        if self._server:
            self._server.abort()

    async def _next_request(self) -> object:
        try:
            return await self._guest.receive()
        except h11.RemoteProtocolError as error:
            raise _Refusal(error.error_status_hint, "the request is not HTTP/1.1") from None

    async def _refuse(self, refusal: _Refusal) -> None:
        self._flow.report(f"refused a request to {self._flow.host}: {refusal}")
        body = f"Keiki's egress proxy refused the request: {refusal}\n".encode()
        head = h11.Response(
            status_code=refusal.status,
            reason=HTTPStatus(refusal.status).phrase,
            headers=[("Content-Length", str(len(body))), ("Connection", "close")],
        )
        await self._guest.send(head)
        with suppress(h11.LocalProtocolError):  # HEAD takes no body
            await self._guest.send(h11.Data(data=body))

    async def _exchange(self, request: h11.Request) -> None:
        try:
            headers, secrets = self._rewrite(self._flow, _checked_headers(request, self._flow))
        except KeikiError as error:
            raise _Refusal(502, error.message) from None
        if secrets:  # The mask cannot see into a compressed answer.
            headers = [header for header in headers if header[0].lower() not in _COMPRESSING]
            headers.append((b"Accept-Encoding", b"identity"))
        server, mask = await self._connect(), Mask(secrets)
        address = ip_address(server.writer.get_extra_info("peername")[0])
        if secrets and not self._tls and (self._flow.tunnelled or is_public(address)):
            raise _Refusal(403, "its rule holds a secret, which crosses the internet by HTTPS only")
        try:
            outgoing = h11.Request(method=request.method, target=request.target, headers=headers)
        except h11.LocalProtocolError:  # Its message would quote the header.
            raise _Refusal(400, "a header is not valid") from None
        await server.send(outgoing)
        await _first_of(self._upload(server), self._download(server, mask))
        if server.http.their_state is h11.SWITCHED_PROTOCOL:
            await _first_of(_copy(self._guest, server, Mask(())), _copy(server, self._guest, mask))

    async def _connect(self) -> Peer:
        if (server := self._server) and server.reusable and not server.at_eof:
            server.http.start_next_cycle()
            return server
        self.hang_up()
        try:
            self._server = await Peer.of(await self._flow.dial(), self._tls, self._flow.host)
        except ssl.SSLCertVerificationError as error:
            raise _Refusal(502, f"its certificate is not valid: {error.verify_message}") from None
        except OSError as error:
            raise _Refusal(502, f"it cannot be reached: {error or 'timed out'}") from None
        return self._server

    async def _upload(self, server: Peer) -> None:
        """It ends only by failing. A server may answer, and close, before it has read it all."""
        while isinstance(event := await self._guest.receive(), h11.Data):
            try:
                await server.send(event)
            except OSError:
                break
        else:
            with suppress(OSError):
                await server.send(h11.EndOfMessage())
        await asyncio.Future()

    async def _download(self, server: Peer, mask: Mask) -> None:
        """If the server fails, so does the guest's connection, as it would have without us."""
        while True:
            match await server.receive():
                case (h11.InformationalResponse() | h11.Response()) as head:
                    headers = [(name, mask.whole(text)) for name, text in head.headers.raw_items()]
                    reason, status = mask.whole(head.reason), head.status_code
                    await self._guest.send(
                        type(head)(status_code=status, reason=reason, headers=headers)
                    )
                    if status == HTTPStatus.SWITCHING_PROTOCOLS:
                        return None
                case h11.Data(data=data):
                    await self._guest.send(*_data(mask.feed(bytes(data))))
                case _:
                    return await self._guest.send(*_data(mask.end()), h11.EndOfMessage())


def _checked_headers(request: h11.Request, flow: Flow) -> Headers:
    """Refuses what could steer the headers to another site, or have them sent back."""
    fields = dict(request.headers)
    if request.method.upper() in _ECHOING_OR_TUNNELLING or not request.target.startswith(b"/"):
        raise _Refusal(400, "a host with header rules takes no TRACE, CONNECT or proxy request")
    if b"content-length" in fields and b"transfer-encoding" in fields:
        raise _Refusal(400, "it has both Content-Length and Transfer-Encoding")
    host = flow.host.encode()
    named = fields.get(b"host", host).lower().removesuffix(b":%d" % flow.port).removesuffix(b".")
    if named != host:
        raise _Refusal(421, f"its Host header is not {flow.host}")
    keeps_upgrade = fields.get(b"upgrade", b"").lower() == b"websocket"
    return [(b"Host", fields.get(b"host", host))] + [
        (name, text)
        for name, text in request.headers.raw_items()
        if name.lower() != b"host" and (name.lower() != b"upgrade" or keeps_upgrade)
    ]


def _data(data: bytes) -> list[h11.Data]:
    return [h11.Data(data=data)] if data else []


async def _copy(source: Peer, sink: Peer, mask: Mask) -> None:
    data = source.http.trailing_data[0] or await source.read()
    while data:
        await sink.write(mask.whole(data))  # Holding bytes back would stall a conversation.
        data = await source.read()


async def _first_of(*work: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
