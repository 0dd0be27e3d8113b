"""`keiki mcp` as a subprocess, under the official client."""

import asyncio
import json
import os
from contextlib import suppress

import pytest
from e2b import AsyncSandbox
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters

from keiki.client.excerpt import Excerpt
from tests.harness import eventually
from tests.harness.server import KEIKI


@pytest.fixture(scope="module")
async def client(server):
    """The server is found by its folder alone."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
    words = [*KEIKI[1:], "mcp", "--data-dir", str(server.data_dir)]
    opened, finished = asyncio.Future(), asyncio.Event()

    async def hold():  # The client must be closed by the task that opened it.
        async with Client(StdioServerParameters(command=KEIKI[0], args=words, env=env)) as client:
            opened.set_result(client)
            await finished.wait()

    holder = asyncio.create_task(hold())
    await asyncio.wait([opened, holder], return_when=asyncio.FIRST_COMPLETED)
    yield opened.result() if opened.done() else holder.result()
    finished.set()
    await holder


@pytest.fixture
def call(client):
    async def call(tool, fails=False, **arguments):
        result = await client.call_tool(tool, arguments)
        text = "".join(part.text for part in result.content)
        assert result.is_error == fails, text
        with suppress(ValueError):
            return json.loads(text)
        return text

    return call


async def test_every_tool_is_described(client):
    tools = (await client.list_tools()).tools
    assert len(tools) == 12 and all(tool.description and tool.annotations for tool in tools)
    readers = {tool.name for tool in tools if tool.annotations.read_only_hint}
    assert readers == {"read_file", "diff", "list_sandboxes"}


async def test_an_agent_tries_fixes_keeps_one_and_undoes_it(call):
    main = await call("create_sandbox")
    await call("write_file", **main, path="repo/f.py", content="x = 1\n")
    server = await call("run", **main, command="sleep 600", background=True)
    before = await call("snapshot", **main)

    check = f"kill -0 {server['pid']} && grep 3 f.py"
    attempts = [{"command": check, "files": {"repo/f.py": f"x = {n}\n"}} for n in (2, 3)]
    bad, good = await call("try_in_forks", **main, attempts=attempts, keep="first", cwd="repo")
    assert "sandbox_id" not in bad and good["stdout"] == "x = 3\n"
    winner = {"sandbox_id": good["sandbox_id"]}
    changes = (await call("diff", **winner, path="/home"))["changes"]
    assert changes == [{"path": "/home/user/repo/f.py", "kind": "modified"}]
    assert "-x = 1\n+x = 3\n" in await call("diff", **winner, path="/home", patch=True)

    assert await call("promote", **winner) == main
    assert await call("read_file", **main, path="repo/f.py") == "x = 3\n"
    await call("rollback", **main, **before)
    assert await call("read_file", **main, path="repo/f.py") == "x = 1\n"

    copies = (await call("fork", **main, count=2))["sandbox_ids"]
    assert (await call("list_sandboxes", root=main["sandbox_id"]))["total"] == 4
    assert await call("kill", id=copies[0]) == {"killed": [copies[0]]}
    await call("kill", id=before["snapshot_id"])
    killed = (await call("kill", id=main["sandbox_id"], descendants=True))["killed"]
    assert sorted(killed) == sorted([main["sandbox_id"], copies[1]])


async def test_long_output_and_files_are_bounded(call, sandbox):
    it = {"sandbox_id": sandbox.sandbox_id}
    result = await call("run", **it, command="seq 1000000 | tee long; echo no >&2; exit 3")
    assert (result["exit_code"], result["stderr"]) == (3, "no\n")
    assert result["stdout"].startswith("1\n2\n") and result["stdout"].endswith("\n1000000\n")
    assert len(result["stdout"]) < 16_000
    whole = "".join(f"{n}\n" for n in range(1, 50_000))
    part = await call("read_file", **it, path="long", offset=100_000)
    assert part == whole[100_000:130_000] + "\n[More from offset 130000]"


async def test_failures_reach_the_model_with_their_cause(call, sandbox):
    it = {"sandbox_id": sandbox.sandbox_id}
    assert "nosuch" in await call("run", fails=True, sandbox_id="nosuch", command="true")
    assert "absent" in await call("read_file", fails=True, **it, path="absent")
    assert "not text" in await call("read_file", fails=True, **it, path="/bin/ls")
    assert "count" in await call("fork", fails=True, **it, count=101)
    assert "nosuch" in await call("rollback", fails=True, **it, snapshot_id="nosuch")
    late = await call("run", **it, command="echo begun; sleep 60", timeout_seconds=1)
    assert late == {"error": "It was killed after 1 s.", "stdout": "begun\n", "stderr": ""}


async def test_a_cancelled_call_kills_its_command(call, sandbox):
    handle = await AsyncSandbox.connect(sandbox.sandbox_id)
    running = asyncio.create_task(call("run", sandbox_id=sandbox.sandbox_id, command="sleep 600"))
    await eventually(handle.commands.list)
    running.cancel()
    await eventually(lambda: not sandbox.commands.list(), "the command to end", timeout=20)


@given(st.lists(st.text("ab", max_size=12)), st.integers(3, 30))
def test_an_excerpt_is_the_start_and_the_end(pieces, limit):
    cut, whole = Excerpt(limit), "".join(pieces)
    for piece in pieces:
        cut.add(piece)
    if len(whole) <= limit:
        assert str(cut) == whole
    else:
        head, note, tail = str(cut).split("\n")
        assert whole.startswith(head) and whole.endswith(tail) and len(head + tail) == limit
        assert note == f"[{len(whole) - limit} characters left out]"
