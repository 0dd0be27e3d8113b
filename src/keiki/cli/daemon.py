"""Puts the engine, the core and the two listeners together."""

import asyncio
import ctypes
import gc
import ipaddress
import logging
import os
import resource
import shlex
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from keiki.api import crucible, e2b
from keiki.api.common import Runner
from keiki.cli.address import Address, announce
from keiki.cli.control_server import controlled
from keiki.cli.setup import prepare_aloud
from keiki.cli.tls import Site
from keiki.core import BaseRoot, Core, Settings
from keiki.engine.container.engine import ContainerEngine, isolate_mounts
from keiki.images import Images

BACKLOG = 4096
# Streams never end by themselves, so waiting longer for open requests would gain nothing.
DRAIN_SECONDS = 0.5

log = logging.getLogger(__name__)


def prepare_process(base_packages: Sequence[str] = ()) -> Images:
    become_daemon()
    return prepare_aloud(base_packages)


def become_daemon() -> None:
    """Call before any thread exists, or only this one would get the private mounts."""
    isolate_mounts()
    os.umask(0o022)
    _keep_freed_memory()
    # Zygotes and dumps inherit this, and guests do not. It takes CAP_SYS_RESOURCE.
    with suppress(PermissionError):
        Path("/proc/self/oom_score_adj").write_text("-1000")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_freed_memory() -> None:
    """Or malloc returns each chunk of a transfer to the kernel, and faults the next one in."""
    trim_threshold, mmap_threshold = -1, -3
    for parameter in (trim_threshold, mmap_threshold):
        ctypes.CDLL(None).mallopt(parameter, 16 << 20)


def open_core(
    data_dir: Path, settings: Settings, images: Images
) -> AbstractAsyncContextManager[Core]:
    engine = ContainerEngine(data_dir, images.criu, images.runtime, spares=settings.spares)
    return Core.open(engine, data_dir, settings, BaseRoot(images.base_root, images.base_digest))


def run(
    data_dir: Path,
    settings: Settings,
    site: Site,
    e2b_socket: socket.socket,
    crucible_socket: socket.socket,
) -> None:
    images = prepare_process(settings.base_packages)
    address = _address(site, e2b_socket, crucible_socket)

    async def serve() -> None:
        async with (
            open_core(data_dir, settings, images) as core,
            _serving(e2b.make_app(core), e2b_socket, site),
            _serving(crucible.make_app(core), crucible_socket, site),
            controlled(core, data_dir, lambda: signal.raise_signal(signal.SIGTERM)),
        ):
            gc.freeze()  # Full collections need not walk the modules loaded so far.
            with announce(data_dir, address):
                log.info("E2B's API is at %s", address.e2b_url)
                log.info("The console is at %s/console/", address.e2b_url)
                log.info("crucible's API is at %s", address.crucible_url)
                folder = shlex.quote(str(data_dir))
                log.info("Ready. For clients' settings, run: keiki env --data-dir %s", folder)
                await asyncio.Future()

    asyncio.run(_until_signalled(serve()))


async def _until_signalled(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)

    def stop() -> None:
        if not task.cancelling():  # A second signal must not cut the clean-up short.
            log.info("Stopping")
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await task


@asynccontextmanager
async def _serving(
    app: web.Application, listener: socket.socket, site: Site
) -> AsyncIterator[None]:
    runner = Runner(app, shutdown_timeout=DRAIN_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=site.context).start()
        yield
    finally:
        await runner.cleanup()


def _address(site: Site, e2b_socket: socket.socket, crucible_socket: socket.socket) -> Address:
    domain = site.domain(e2b_socket.getsockname()[1])
    if site.context is None:
        return Address(_url(e2b_socket), _url(crucible_socket), domain)
    crucible_url = f"https://api.{site.name}:{crucible_socket.getsockname()[1]}"
    return Address(f"https://api.{domain}", crucible_url, domain, site.authority_file)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
