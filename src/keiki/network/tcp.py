"""One published TCP port."""

import socket

from keiki.network.guest import OpenSocket, dial_guest
from keiki.network.streams import Acceptor, relay


class TcpForwarder(Acceptor):
    def __init__(
        self, listener: socket.socket, guest_port: int, open_socket: OpenSocket, limit: int
    ) -> None:
        async def serve(client: socket.socket) -> None:
            with await dial_guest(open_socket, guest_port) as guest:
                await relay(client, guest)

        super().__init__(listener, serve, limit)
