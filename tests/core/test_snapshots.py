"""Snapshots, and what survives a restart."""

import signal

import pytest

from keiki.core import (
    Operation,
    SandboxNotFoundError,
    SnapshotNotFoundError,
    State,
    TemplateNotFoundError,
)
from keiki.errors import ConflictError, InvalidError
from tests.harness import wait_until


async def test_a_snapshot_outlives_its_source_and_its_descendants_outlive_it(user):
    source = await user.new(env={"A": "1"}, metadata={"from": "source"}, memory_mib=512)
    has_process = await user.remember(source)
    snapshot = await user.snapshot(source.id)
    await user.kill(source.id)
    created = await user.new(template=snapshot.reference, env={"B": "2"})
    (forked,) = await user.fork_snapshot(snapshot.id, count=1)
    await user.delete_snapshot(snapshot.reference)
    assert await user.shell(created, "echo $A$B") == "12"
    assert (created.metadata, created.resources.memory_mib) == ({}, 512)
    assert (forked.end_at, forked.source_snapshot_id) == (None, snapshot.id)
    assert await has_process((await user.fork(forked.id, count=1, timeout=60))[0])
    with pytest.raises(SnapshotNotFoundError):
        await user.delete_snapshot(snapshot.id)


async def test_names_and_tags(user):
    source = await user.new()
    for content, name in (("old", "Work"), ("tagged", "work:v1"), ("new", f"{user.team}/work")):
        await user.shell(source, f"echo {content} > ~/file")
        await user.snapshot(source.id, name=name, memory=False)
    assert [s.reference for s in user.list_snapshots(name="work").items] == [
        f"{user.team}/work:default",
        f"{user.team}/work:v1",
    ]
    assert await user.shell(await user.new(template="work"), "cat ~/file") == "new"
    assert await user.shell(await user.new(template="work:v1"), "cat ~/file") == "tagged"
    for name in ("base", "other/work", "a b", "work:", "x" * 129):
        with pytest.raises(InvalidError):
            await user.snapshot(source.id, name=name)
    await user.delete_snapshot("work")
    assert user.list_snapshots(source_id=source.id).items == []
    with pytest.raises(TemplateNotFoundError):
        await user.new(template="work:v1")
    with pytest.raises(SnapshotNotFoundError):
        await user.delete_snapshot("base")


async def test_a_restart_keeps_what_is_stored_and_records_what_is_lost(host, user):
    paused, running = await user.new(metadata={"a": "b"}, timeout=600), await user.new()
    has_process = await user.remember(paused)
    await user.pause(paused.id)
    token, snapshot = user.access_token(paused), await user.snapshot(paused.id, name="kept")
    templates = user.templates()
    await host.restart()

    assert user.templates() == templates
    assert vars(user.get(paused.id)) == vars(paused)
    assert user.get_snapshot("kept") == snapshot
    with pytest.raises(SandboxNotFoundError, match="server stopped"):
        user.get(running.id)
    assert await has_process(await user.resume(paused.id))
    await host.core.enter(paused.id, token, Operation.EXEC)
    assert (await user.events(paused.id))[:2] == ["created from base", "paused"]
    await user.kill(paused.id)
    assert await has_process(await user.new(template="kept"))


async def test_a_new_root_rebuilds_the_template_and_spares_paused_sandboxes(host, user):
    sandbox = await user.new()
    has_process = await user.remember(sandbox)
    await user.pause(sandbox.id)
    (before,) = user.templates()
    host.digest += "0"
    await host.restart()
    (after,) = user.templates()
    assert after.created_at > before.created_at
    assert await has_process(await user.resume(sandbox.id))
    assert (await user.new()).state is State.RUNNING


async def test_two_cores_cannot_share_a_data_folder(host, user):
    with pytest.raises(ConflictError, match="Another Keiki server"):
        async with host.open():
            pass
    assert await user.shell(await user.new(), "echo fine") == "fine"


def test_a_crash_keeps_an_acknowledged_pause_and_create(start_server):
    server = start_server()

    def create():
        return server.api.post("/v2/sandboxes", json={"templateID": "base"}).json()["sandboxID"]

    running, paused = create(), create()
    assert server.api.post(f"/sandboxes/{paused}/pause").status_code == 204
    server.stop(signal.SIGKILL)
    server.start()
    assert server.api.post(f"/v2/sandboxes/{paused}/connect", json={}).status_code == 201
    assert server.api.get(f"/sandboxes/{running}").status_code == 200
    wait_until(lambda: "adopted" in server.api.get(f"/sandboxes/{running}/logs").text)
