"""The daemon's end of control.py."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict
from pathlib import Path

from keiki.cli.control import SOCKET, socket_path
from keiki.core import Core
from keiki.errors import InvalidError, KeikiError


@asynccontextmanager
async def controlled(core: Core, data_dir: Path, stop: Callable[[], object]) -> AsyncIterator[None]:
    async def obey(words: list[str]) -> object:
        match words:
            case ["df"]:
                return asdict(await core.usage())
            case ["build-interpreter"]:
                await core.build_interpreter()
                return None
            case ["stop", "keep" | "pause" | "kill" as fate]:
                running = await core.prepare_to_stop(fate)
                stop()
                return running
        raise InvalidError("The server is another version of Keiki.", hint="Restart it.")

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            try:
                reply = {"result": await obey((await reader.readline()).decode().split())}
            except KeikiError as error:
                reply = {"error": error.message, "hint": error.hint}
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    with socket_path(data_dir) as path:
        server = await asyncio.start_unix_server(answer, path)
        os.chmod(path, 0o600)
    try:
        with closing(server):
            yield
    finally:
        (data_dir / SOCKET).unlink(missing_ok=True)
