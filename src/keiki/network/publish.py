"""A sandbox's published ports, forwarded in user space."""

import socket
from collections.abc import Sequence

from keiki.errors import ConflictError
from keiki.network.guest import OpenSocket
from keiki.network.mapping import PortMapping
from keiki.network.tcp import TcpForwarder
from keiki.network.udp import UdpForwarder

MAX_CONNECTIONS = 1024
"""TCP connections per published port. More wait in the listen queue."""
MAX_FLOWS = 1024
"""UDP peers per published port. One more replaces the longest silent."""


class PublishedPorts:
    """Binds all the mappings or none. Make and use it on the event loop."""

    def __init__(
        self, mappings: Sequence[PortMapping], default_host: str, open_socket: OpenSocket
    ) -> None:
        self._forwarders: list[TcpForwarder | UdpForwarder] = []
        for mapping in mappings:
            host = mapping.host_ip or default_host
            try:
                self._publish(mapping, host, open_socket)
            except OSError as error:
                self.close()
                raise ConflictError(
                    f"Cannot publish {mapping.protocol} port {mapping.host_port} on {host}: "
                    f"{error.strerror}"
                ) from error

    def disconnect(self) -> None:
        """Drop the connections and flows, and keep the ports."""
        for forwarder in self._forwarders:
            forwarder.disconnect()

    def close(self) -> None:
        """The ports are free when this returns."""
        while self._forwarders:
            self._forwarders.pop().close()

    def _publish(self, mapping: PortMapping, host: str, open_socket: OpenSocket) -> None:
        tcp = mapping.protocol == "tcp"
        kind = socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM
        places = socket.getaddrinfo(host, mapping.host_port, type=kind)
        for family, address in dict.fromkeys((place[0], place[4]) for place in places):
            listener = socket.socket(family, kind)
            try:
                if family == socket.AF_INET6:
                    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                if tcp:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.setblocking(False)
                listener.bind(address)
                self._forwarders.append(
                    TcpForwarder(listener, mapping.guest_port, open_socket, MAX_CONNECTIONS)
                    if tcp
                    else UdpForwarder(listener, mapping.guest_port, open_socket, MAX_FLOWS)
                )
            except OSError:
                listener.close()
                raise
