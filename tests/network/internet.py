"""A mock internet in a namespace of its own. The test run has routes to it and nowhere else."""

import asyncio
import io
import os
import socket
import subprocess
import threading
import zipfile
from contextlib import closing, contextmanager, suppress

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from aiohttp import web

from keiki.network import namespaces
from keiki.network.authority import Authority

HOST = "11.22.33.1"
"""The address of the machine that the server runs on."""
DNS, WEB, OTHER = "11.22.33.53", "11.22.33.80", "11.22.33.81"
MIRROR, INTRANET = "10.77.0.5", "10.77.0.6"
ECHO_PORT, SOCKS_PORT, SILENT_PORT = 7, 1080, 9999

# `neighbour.test` shares an address with `web.test`, as a CDN's customers do.
ZONE = {
    "web.test": WEB,
    "neighbour.test": WEB,
    "other.test": OTHER,
    "mirror.corp.test": MIRROR,
    "intranet.corp.test": INTRANET,
    "keiki.test": "127.0.0.1",
}


def sh(script):
    return subprocess.run(
        ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


class Namespace:
    def __init__(self):
        home = namespaces.open_current()
        namespaces.enter_new()
        self.fd = namespaces.open_current()
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        sh("ip link set lo up")
        namespaces.enter(home)
        os.close(home)

    @contextmanager
    def entered(self):
        home = namespaces.open_current()
        namespaces.enter(self.fd)
        try:
            yield
        finally:
            namespaces.enter(home)
            os.close(home)

    def socket(self, kind=socket.SOCK_STREAM):
        with self.entered():
            return socket.socket(socket.AF_INET, kind)

    def sh(self, script):
        with self.entered():
            return sh(script)

    def close(self):
        os.close(self.fd)


class Internet:
    def __init__(self, folder):
        self.namespace = Namespace()
        self.authority = Authority(folder / "authority.pem", "Mock internet")
        self.bundle = folder / "bundle.pem"
        self.bundle.write_text(self.authority.certificate)
        self.queries = []
        """Every name that its DNS server was asked for."""
        self.api = None
        """A handler that a test sets, for all under /api/."""
        self.files = folder / "files"
        """Served under /files/."""
        self.files.mkdir()
        self.tunnelled = []
        """The host and port of each request to its SOCKS5 server, which wants `user:password`."""
        self.echoed = []
        """What each connection to the TCP echo port has sent."""
        sh(f"""
            ip link add wan type veth peer name lan netns {self.namespace.path}
            ip address add {HOST}/24 dev wan
            ip link set wan up
            ip route add {MIRROR} via {WEB}
        """)
        addresses = f"{DNS}/24 {WEB}/24 {OTHER}/24 {MIRROR}"
        self.namespace.sh(f"""
            for address in {addresses}; do ip address add $address dev lan; done
            ip link set lan up
        """)
        (folder / "resolv.conf").write_text(f"nameserver {DNS}\n")
        sh(f"mount --bind {folder}/resolv.conf /etc/resolv.conf")
        self._ready = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()
        assert self._ready.wait(60)

    def _run(self):
        with self.namespace.entered():
            asyncio.run(self._serve())

    async def _serve(self):
        loop = asyncio.get_running_loop()
        app = web.Application()
        app.router.add_get("/simple/greeting/", _index)
        app.router.add_get(f"/{_WHEEL}", _wheel)
        app.router.add_get("/bytes/{count}", _bytes)
        app.router.add_route("*", "/api/{name}", self._api)
        app.router.add_static("/files", self.files)
        app.router.add_get("/", _describe)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        tls = self.authority.server_context([*ZONE, "*.web.test"])
        for port, context in (80, None), (8080, None), (443, tls):
            await web.TCPSite(runner, "0.0.0.0", port, ssl_context=context).start()
        await asyncio.start_server(self._echo, "0.0.0.0", ECHO_PORT)
        await asyncio.start_server(self._socks, "0.0.0.0", SOCKS_PORT)
        # It never accepts, so it leaves a half-closed connection as it is.
        self._silent = socket.create_server((WEB, SILENT_PORT))
        for answer, place in (self._look_up, (DNS, 53)), (bytes, (WEB, ECHO_PORT)):
            await loop.create_datagram_endpoint(lambda answer=answer: _Datagrams(answer), place)
        self._ready.set()
        await asyncio.Future()

    async def _api(self, request):
        return await self.api(request)

    async def _echo(self, reader, writer):
        self.echoed.append(received := bytearray())
        try:
            while data := await reader.read(65536):
                received += data
                writer.write(data)
        except ConnectionError:
            pass
        writer.close()

    async def _socks(self, reader, writer):
        async def counted(skip):
            return await reader.readexactly((await reader.readexactly(skip + 1))[-1])

        with closing(writer):
            if 2 not in await counted(1):
                writer.write(b"\5\xff")
                return
            writer.write(b"\5\2")
            if (await counted(1), await counted(0)) != (b"user", b"password"):
                writer.write(b"\1\1")
                return
            writer.write(b"\1\0")
            if (await reader.readexactly(4))[3] == 3:
                host = (await counted(0)).decode()
            else:
                host = socket.inet_ntoa(await reader.readexactly(4))
            port = int.from_bytes(await reader.readexactly(2))
            self.tunnelled.append((host, port))
            far = await asyncio.open_connection(ZONE.get(host, host), port)
            writer.write(b"\5\0\0\1" + bytes(6))
            await asyncio.gather(_copy(reader, far[1]), _copy(far[0], writer))

    def _look_up(self, data):
        query = dns.message.from_wire(data)
        reply, question = dns.message.make_response(query), query.question[0]
        self.queries.append(name := question.name.to_text(omit_final_dot=True))
        address = next((ZONE[each] for each in ZONE if f".{name}".endswith(f".{each}")), None)
        records = {"A": [address], "AAAA": [], "TXT": [f"{n}{'x' * 200}" for n in range(2)]}
        kind = dns.rdatatype.to_text(question.rdtype)
        if address is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif records.get(kind):
            reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", kind, *records[kind]))
        return reply.to_wire()


async def _copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)


class _Datagrams(asyncio.DatagramProtocol):
    def __init__(self, answer):
        self._answer = answer

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, data, peer):
        self._transport.sendto(self._answer(data), peer)


_WHEEL = "greeting-1.0-py3-none-any.whl"


async def _describe(request):
    reached = request.transport.get_extra_info("sockname")[0]
    return web.Response(text=f"{request.host} at {reached} for {request.remote}")


async def _bytes(request):
    return web.Response(body=bytes(int(request.match_info["count"])))


async def _index(request):
    return web.Response(text=f'<a href="/{_WHEEL}">{_WHEEL}</a>', content_type="text/html")


async def _wheel(request):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from the mirror')")
        about = "greeting-1.0.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    return web.Response(body=buffer.getvalue())
