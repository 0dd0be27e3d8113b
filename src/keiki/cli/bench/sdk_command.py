"""`true` through E2B's SDK, less what the same call takes against a server that does nothing."""

import asyncio
import socket

from aiohttp import web
from e2b import Sandbox

from keiki.api.e2b.envd.framing import END_OF_STREAM, frame
from keiki.cli.bench.figures import Samples
from keiki.cli.bench.rig import Rig

_EVENTS = b'{"event":{"start":{"pid":2}}}', b'{"event":{"end":{"exited":true}}}'
_REPLY = b"".join([*map(frame, _EVENTS), frame(b"{}", END_OF_STREAM)])


async def measure(rig: Rig, sandbox: str, times: int) -> Samples:
    def run_through(url: str) -> Samples:
        options = {"api_url": rig.address.e2b_url, "api_key": rig.key, "sandbox_url": url}
        commands, samples = Sandbox.connect(sandbox, **options).commands, Samples()  # type: ignore[call-overload]
        for _ in range(times):
            with samples.timing():
                commands.run("true")
        return samples

    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.Response(body=_REPLY, content_type="application/connect+json")

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        own = await asyncio.to_thread(run_through, f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        await runner.cleanup()
    whole = await asyncio.to_thread(run_through, rig.address.e2b_url)
    return Samples([seconds - own.median for seconds in whole.values])
