import inspect

import e2b
import e2b_code_interpreter
import pytest

from keiki import AsyncSandbox, Change, Sandbox, Task


async def test_every_async_call(server):
    sandbox = await AsyncSandbox.create()
    snapshot = await sandbox.create_snapshot()
    [copy] = await sandbox.fork(60, envs={"A": "1"})
    assert isinstance(copy, AsyncSandbox)
    await copy.commands.run("echo $A >a")
    assert await copy.diff() == [Change("/home/user/a", "added")]
    assert (await AsyncSandbox.patch(copy.sandbox_id, "/home/user")).endswith(b"@@\n+1\n")
    assert (await copy.promote()).sandbox_id == sandbox.sandbox_id
    results = await sandbox.map(["cat a", Task("cat a", files={"a": "2"})])
    assert [result.stdout for result in results] == ["1\n", "2"]
    [result] = [result async for result in sandbox.imap(["true"], keep="first")]
    await sandbox.rollback(snapshot)
    assert await sandbox.diff(against=result.sandbox) == [Change("/home/user/a", "deleted")]
    assert [node.kind for node in await sandbox.lineage()] == ["sandbox", "snapshot", "sandbox"]
    assert len((await sandbox.kill_tree(snapshots=True)).sandboxes) == 2
    with pytest.raises(e2b.SandboxNotFoundException):
        await sandbox.map(["true"])


def test_both_classes_take_the_same_arguments():
    def calls(kind):
        own = (name for name in vars(kind) if not name.startswith("_"))
        return {name: inspect.signature(getattr(kind, name)).parameters for name in own}

    assert calls(Sandbox) == calls(AsyncSandbox) != {}


def test_counts_past_the_sdks_and_connection_options_on_the_class(server, monkeypatch):
    class Notebook(Sandbox, e2b_code_interpreter.Sandbox):
        pass

    for name in server.environment:
        monkeypatch.delenv(name)
    source = Notebook.create("base", **server.sdk)
    copies = Notebook.fork(source.sandbox_id, count=21, **server.sdk)
    assert [type(copy) for copy in copies] == [Notebook] * 21
    assert copies[-1].commands.run("hostname").stdout.strip() == copies[-1].sandbox_id
    for count in 0, 101, True:
        with pytest.raises(e2b.InvalidArgumentException, match="between 1 and 100"):
            source.fork(count=count)
