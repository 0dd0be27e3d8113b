"""`true` through E2B's SDK, less what the same call takes against a server that does nothing."""

import asyncio
import socket
import subprocess
import sys

from e2b import Sandbox

from keiki.api.e2b.envd.framing import END_OF_STREAM, frame
from keiki.cli.bench.figures import Samples
from keiki.cli.bench.rig import Rig

_EVENTS = b'{"event":{"start":{"pid":2}}}', b'{"event":{"end":{"exited":true}}}'
_REPLY = b"".join([*map(frame, _EVENTS), frame(b"{}", END_OF_STREAM)])
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/connect+json\r\nContent-Length: %d\r\n\r\n"
# Answers once a request's last chunk has come.
_STUB = r"""
import socket, sys
listener, reply = socket.socket(fileno=0), bytes.fromhex(sys.argv[1])
while True:
    with listener.accept()[0] as client:
        while data := client.recv(65536):
            if data.endswith((b"0\r\n\r\n", b"}")):
                client.sendall(reply)
"""


async def measure(rig: Rig, sandbox: str, times: int) -> Samples:
    def run_through(url: str) -> Samples:
        options = {"api_url": rig.address.e2b_url, "api_key": rig.key, "sandbox_url": url}
        commands, samples = Sandbox.connect(sandbox, **options).commands, Samples()  # type: ignore[call-overload]
        for _ in range(times):
            with samples.timing():
                commands.run("true")
        return samples

    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-c", _STUB, (_HEAD % len(_REPLY) + _REPLY).hex()]
        with subprocess.Popen(argv, stdin=listener.fileno()) as stub:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                own = await asyncio.to_thread(run_through, url)
            finally:
                stub.kill()
    whole = await asyncio.to_thread(run_through, rig.address.e2b_url)
    return Samples([seconds - own.median for seconds in whole.values])
