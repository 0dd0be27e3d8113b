"""Drives the sandbox of `openai-agents[e2b]`, with no model. See docs/compatibility.md."""

import asyncio
import io
from pathlib import Path

from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest
from agents.sandbox.entries import File


async def check(**options):
    client = E2BSandboxClient()
    manifest = Manifest(entries={"given.txt": File(content=b"given")})
    session = await client.create(manifest=manifest, options=E2BSandboxClientOptions(**options))
    await session.start()
    done = await session.exec("cat given.txt; exit 3")
    assert (done.stdout, done.exit_code) == (b"given", 3), done
    await session.write(Path("deep/blob"), io.BytesIO(bytes(range(256))))
    assert len(await session.ls("deep")) == 1
    terminal = await session.pty_exec_start("cat", tty=True, yield_time_s=0.3)
    echo = await session.pty_write_stdin(
        session_id=terminal.process_id, chars="typed\n", yield_time_s=2
    )
    assert b"typed" in echo.output, echo
    await session.pty_terminate_all()

    archive = await session.persist_workspace()
    await session.rm("deep", recursive=True)
    await session.hydrate_workspace(archive)
    await session.aclose()
    session = await client.resume(session.state)
    await session.start()
    assert (await session.read(Path("deep/blob"))).read() == bytes(range(256))
    await session.aclose()


async def main():
    await check(sandbox_type="e2b", pause_on_exit=True)
    await check(sandbox_type="e2b", pause_on_exit=True, workspace_persistence="snapshot")
    await check(sandbox_type="e2b_code_interpreter", pause_on_exit=True)


asyncio.run(main())
print("ok")
