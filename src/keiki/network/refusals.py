"""Tells each sandbox's log what the firewall has refused it."""

import socket
import struct
from collections.abc import Mapping
from contextlib import suppress

from keiki.network import netlink, ruleset
from keiki.network.link import Link
from keiki.network.netlink import attribute
from keiki.network.perimeter import refusal

BY_POLICY = "the sandbox's network policy does not allow it"

_CONFIGURE = 4 << 8 | 1
_PAYLOAD, _PREFIX = 9, 10
_PROTOCOLS = {socket.IPPROTO_TCP: "TCP", socket.IPPROTO_UDP: "UDP"}


def by_perimeter(name: str, address: str) -> str:
    error = refusal(name, address)
    return f"{error.message}. {error.hint}"


def subscribe(sock: socket.socket) -> None:
    head = struct.pack(">BBH", socket.AF_INET, 0, ruleset.LOG_GROUP)
    bind, copy_packets = attribute(1, b"\1"), attribute(2, struct.pack(">IBx", 64, 2))
    netlink.call(sock, netlink.message(_CONFIGURE, 0, head, bind, copy_packets))
    sock.setblocking(False)


def deliver(sock: socket.socket, links: Mapping[str, Link]) -> None:
    with suppress(OSError):  # An overrun loses some reports.
        for _, body in netlink.messages(sock.recv(65536)):
            fields = netlink.attributes(body[4:])
            packet = fields.get(_PAYLOAD, b"")
            if len(packet) >= 20 and (link := links.get(socket.inet_ntoa(packet[12:16]))):
                link.report(_describe(packet, fields[_PREFIX].rstrip(b"\0").decode()))


def _describe(packet: bytes, reason: str) -> str:
    target = address = socket.inet_ntoa(packet[16:20])
    if reason == ruleset.BY_LIMIT:
        return (
            f"refused traffic past the limit of {ruleset.MAX_FLOWS} connections "
            f"or {ruleset.DNS_RATE} DNS queries a second"
        )
    if protocol := _PROTOCOLS.get(packet[9]):
        ports = packet[(packet[0] & 0xF) * 4 :]
        target = f"{address}:{int.from_bytes(ports[2:4])} over {protocol}"
    cause = BY_POLICY if reason == ruleset.BY_POLICY else by_perimeter(address, address)
    return f"refused {target}: {cause}"
