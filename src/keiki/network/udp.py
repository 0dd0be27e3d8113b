"""One published UDP port. Each peer gets its own socket in the guest, so replies find it."""

import asyncio
import socket
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from keiki.network.guest import LOOPBACKS, OpenSocket

_MAX_DATAGRAM_BYTES = 65535
_IDLE_SECONDS = 120

_Peer = tuple[Any, ...]


@dataclass(slots=True)
class _Flow:
    guest: socket.socket
    loopback: int
    active_at: float


class UdpForwarder:
    def __init__(
        self, listener: socket.socket, guest_port: int, open_socket: OpenSocket, limit: int
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._guest_port = guest_port
        self._open_socket = open_socket
        self._limit = limit
        self._flows: OrderedDict[_Peer, _Flow] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(listener, self._from_peer)

    def disconnect(self) -> None:
        for peer in list(self._flows):
            self._drop(peer)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self.disconnect()

    def _from_peer(self) -> None:
        # UDP may lose a datagram, so one that meets an error is dropped.
        with suppress(OSError):
            data, peer = self._listener.recvfrom(_MAX_DATAGRAM_BYTES)
            flow = self._flows.get(peer) or self._open(peer, 0)
            if not self._deliver(peer, flow, data):
                other = (flow.loopback + 1) % len(LOOPBACKS)
                self._drop(peer)
                self._deliver(peer, self._open(peer, other), data)

    def _deliver(self, peer: _Peer, flow: _Flow, data: bytes) -> bool:
        """False if nothing listens there. On loopback the refusal is in when `send` returns."""
        self._touch(peer, flow)
        try:
            flow.guest.send(data)
        except ConnectionRefusedError:
            return False
        return not flow.guest.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    def _from_guest(self, peer: _Peer, flow: _Flow) -> None:
        with suppress(OSError):
            self._listener.sendto(flow.guest.recv(_MAX_DATAGRAM_BYTES), peer)
            self._touch(peer, flow)

    def _open(self, peer: _Peer, loopback: int) -> _Flow:
        family, host = LOOPBACKS[loopback]
        guest = self._open_socket(family, socket.SOCK_DGRAM)
        try:
            guest.connect((host, self._guest_port))
        except OSError:
            guest.close()
            raise
        if len(self._flows) >= self._limit:
            self._drop(next(iter(self._flows)))
        flow = self._flows[peer] = _Flow(guest, loopback, self._loop.time())
        self._loop.add_reader(guest, self._from_guest, peer, flow)
        self._timer = self._timer or self._loop.call_later(_IDLE_SECONDS, self._drop_idle)
        return flow

    def _touch(self, peer: _Peer, flow: _Flow) -> None:
        flow.active_at = self._loop.time()
        self._flows.move_to_end(peer)

    def _drop(self, peer: _Peer) -> None:
        guest = self._flows.pop(peer).guest
        self._loop.remove_reader(guest)
        guest.close()

    def _drop_idle(self) -> None:
        self._timer = None
        for peer, flow in list(self._flows.items()):
            if (due := flow.active_at + _IDLE_SECONDS) > self._loop.time():
                self._timer = self._loop.call_at(due, self._drop_idle)
                return
            self._drop(peer)
