"""What the network adds to a fork, to a sandbox's downloads, and to requests for its ports."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from keiki.cli.bench.figures import Row, Samples
from keiki.cli.bench.rig import Rig
from keiki.engine.container import linux
from keiki.errors import EngineError
from keiki.network import Network, Perimeter, namespaces
from keiki.network.egress import Egress

_COPIES = 100
_SIZE = 10**9
_PORT, _WEB_PORT = 8000, 80
# They exist only in the benchmark's namespaces, and have to look public.
_NEAR, _FAR = "11.22.33.1", "11.22.33.2"
_PEER = Path(__file__).with_name("network_peer.py").read_text()


async def rows(rig: Rig) -> AsyncIterator[Row]:
    yield await _wiring(rig)
    sandbox = await rig.create()
    for row in await _egress(rig, sandbox):
        yield row
    await rig.run(sandbox, "sh", "-c", f'python3 -c "$0" serve {_PORT} > /dev/null 2>&1 &', _PEER)
    with _serving(_PORT):
        for row in await _ingress(rig, sandbox):
            yield row


async def _wiring(rig: Rig) -> Row:
    """On bare namespaces, since a whole fork varies by more than this takes."""
    samples, policy = Samples(), Network(full_egress=True)
    async with Egress.open(Perimeter()) as egress:

        async def wire(guests: list[int]) -> None:
            await asyncio.gather(*(egress.link("", policy, print).wire(each) for each in guests))

        for _ in range(rig.runs):
            with ExitStack() as stack:
                guests = [stack.enter_context(_namespace()) for _ in range(_COPIES)]
                await samples.time(partial(wire, guests))
    each = Samples([value / _COPIES for value in samples.values], samples.cpu_seconds / _COPIES)
    return Row(f"Networking for each copy in a fork of {_COPIES}", each, limit=0.003)


async def _egress(rig: Rig, sandbox: str) -> list[Row]:
    # A rule for any host sends all of port 80 through the proxy, and needs no DNS server.
    checked = await rig.create(network={"rules": {"unused.test": [{}]}})
    found = []
    with _namespace() as far, ExitStack() as stack:
        _ip(f"link add wan up type veth peer name lan netns /proc/{os.getpid()}/fd/{far}")
        _ip(f"address add {_NEAR}/30 dev wan")
        with linux.entered(far, linux.CLONE_NEWNET):
            _ip("link set lan up")
            _ip(f"address add {_FAR}/30 dev lan")
            stack.enter_context(_serving(_WEB_PORT))
        for name, guest, size, times in (
            ("A sandbox's download of 1 GB", sandbox, _SIZE, 1),
            ("The same through the name-checking proxy", checked, _SIZE, 1),
            ("A request on a new connection through that proxy", checked, 100, 200),
        ):
            fetch = "-c", _PEER, "fetch", str(_WEB_PORT), _FAR, str(size), str(times)
            ours, direct = Samples(), Samples()
            await rig.run(guest, "python3", *fetch)  # The server first has to notice the new link.
            for _ in range(rig.runs):
                ours.values += map(float, (await rig.run(guest, "python3", *fetch)).split())
                direct.values += map(
                    float, subprocess.check_output([sys.executable, *fetch]).split()
                )
            found.append(Row(name, ours, direct, "the host's own"))
    return found


async def _ingress(rig: Rig, sandbox: str) -> list[Row]:
    async def get(origin: str, size: int) -> None:
        host = {"Host": f"{_PORT}-{sandbox}.localhost"}
        async with rig.http.get(f"{origin}/{size}", headers=host, raise_for_status=True) as reply:
            async for chunk, _ in reply.content.iter_chunks():
                size -= len(chunk)
        assert size == 0

    for _ in range(500):
        with suppress(EngineError):
            await rig.ask(sandbox, _PORT, "/1")
            break
        await asyncio.sleep(0.02)
    found = []
    for name, size, times in ("A request to", 100, 400), ("1 GB from", _SIZE, 1):
        ours, direct = [
            await Samples().time(partial(get, origin, size), times * rig.runs)
            for origin in (rig.address.e2b_url, f"http://127.0.0.1:{_PORT}")
        ]
        found.append(Row(f"{name} a sandbox's port", ours, direct, "a direct connection"))
    return found


@contextmanager
def _namespace() -> Iterator[int]:
    home = namespaces.open_current()
    namespaces.enter_new()
    namespace = namespaces.open_current()
    namespaces.enter(home)
    os.close(home)
    try:
        yield namespace
    finally:
        os.close(namespace)


@contextmanager
def _serving(port: int) -> Iterator[None]:
    argv = sys.executable, "-c", _PEER, "serve", str(port)
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield
        finally:
            process.kill()


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)
