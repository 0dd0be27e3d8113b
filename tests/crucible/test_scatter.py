"""Large replies that go to the socket in parts."""

import random
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from keiki.api.common import write_parts


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
@pytest.mark.parametrize("room", [16 << 10, 4 << 20])
async def test_parts_arrive_whole_and_in_order_however_little_the_socket_takes(version, room):
    draw = random.Random(room)
    sizes = [[1], [8, 300_000, 0, 3], [70] * 3000, [5], [1 << 20], [65_536, 1]] * 3
    writes = [[memoryview(draw.randbytes(size)) for size in each] for each in sizes]

    async def reply(request):
        connection = request.transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
        await (response := web.StreamResponse()).prepare(request)
        for parts in writes:
            await write_parts(request, parts)
        return response

    async with RawTestServer(reply) as server, aiohttp.ClientSession(version=version) as client:
        received = await (
            await client.get(server.make_url("/"), headers={"Connection": "close"})
        ).read()
    assert (received == b"".join(map(b"".join, writes))) is True
