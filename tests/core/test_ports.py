"""The forwarders, with this test's own loopback as the guest's network."""

import asyncio
import os
import socket
from contextlib import closing

import pytest

from keiki.errors import ConflictError
from keiki.network import PortMapping, PublishedPorts, publish
from tests.core.sockets import free_port

LOOPBACKS = pytest.mark.parametrize("loopback", ["127.0.0.1", "::1"])


def open_socket(family, kind):
    made = socket.socket(family, kind)
    made.setblocking(False)
    return made


def published(*mappings):
    return closing(PublishedPorts(mappings, "127.0.0.1", open_socket))


async def echo_at_end(reader, writer):
    with closing(writer):
        writer.write(await reader.read())
        await writer.drain()


async def echo_lines(reader, writer):
    with closing(writer):
        async for line in reader:
            writer.write(line)


def port_of(server):
    return server.sockets[0].getsockname()[1]


@LOOPBACKS
async def test_tcp_carries_exact_bytes_across_a_half_close(loopback):
    data, port = os.urandom(8 << 20), free_port()
    async with await asyncio.start_server(echo_at_end, loopback, 0) as server:
        with published(PortMapping(port, port_of(server))):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer):
                writer.write(data)
                writer.write_eof()
                assert await reader.read() == data


async def test_a_closed_guest_port_resets_the_client():
    port = free_port()
    with published(PortMapping(port, free_port())), pytest.raises(ConnectionResetError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            await reader.read()


async def test_connections_past_the_limit_wait_their_turn(monkeypatch):
    monkeypatch.setattr(publish, "MAX_CONNECTIONS", 1)
    port = free_port()
    async with await asyncio.start_server(echo_lines, "127.0.0.1", 0) as server:
        with published(PortMapping(port, port_of(server))) as ports:
            first_reader, first = await asyncio.open_connection("127.0.0.1", port)
            second_reader, second = await asyncio.open_connection("127.0.0.1", port)
            second.write(b"second\n")
            waiting = asyncio.create_task(second_reader.readline())
            for _ in range(20):
                first.write(b"first\n")
                assert await first_reader.readline() == b"first\n"
            assert not waiting.done()
            first.close()
            assert await waiting == b"second\n"
            ports.disconnect()
            with pytest.raises(ConnectionResetError):
                await second_reader.read()


@LOOPBACKS
async def test_udp_replies_reach_their_peers_and_flows_are_bounded(loopback, monkeypatch):
    monkeypatch.setattr(publish, "MAX_FLOWS", 3)
    loop, port = asyncio.get_running_loop(), free_port()
    family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
    opened = []

    def open_counted(family, kind):
        opened.append(open_socket(family, kind))
        return opened[-1]

    with open_socket(family, socket.SOCK_DGRAM) as server:
        server.bind((loopback, 0))
        mapping = PortMapping(port, server.getsockname()[1], "udp")
        with closing(PublishedPorts([mapping], "127.0.0.1", open_counted)):
            for size in (0, 1, 100, 1400, 9000, 60_000):
                with open_socket(socket.AF_INET, socket.SOCK_DGRAM) as peer:
                    peer.sendto(data := os.urandom(size), ("127.0.0.1", port))
                    request, origin = await loop.sock_recvfrom(server, 65535)
                    server.sendto(request[::-1], origin)
                    assert await loop.sock_recv(peer, 65535) == data[::-1]
            assert sum(each.fileno() >= 0 for each in opened) == 3
    assert all(each.fileno() < 0 for each in opened)


async def test_one_busy_port_leaves_the_others_unbound():
    free = free_port()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        taken = busy.getsockname()[1]
        with pytest.raises(ConflictError, match=f"port {taken} on 127.0.0.1: Address already"):
            published(PortMapping(free, 80), PortMapping(taken, 80))
    socket.create_server(("127.0.0.1", free)).close()
