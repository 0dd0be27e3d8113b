import json
import os
import signal
from contextlib import closing

import pytest
from e2b import Sandbox

from keiki.store import Database
from keiki.store.events import TEAM_BYTES, EventTables, append_events
from tests.core.driver import Host
from tests.e2b.support import forks_of, refusal
from tests.harness import wait_until
from tests.harness.callers import api_of, new_key
from tests.harness.server import copy_used_folder


def events_of(server, sandbox_id, **query):
    query = {"orderAsc": "true", "limit": 100, **query}
    return server.api.get(f"/events/sandboxes/{sandbox_id}", params=query).raise_for_status().json()


def kinds(events):
    return [event["type"].removeprefix("sandbox.lifecycle.") for event in events]


def test_a_life_is_told_in_order(server):
    sandbox = Sandbox.create(metadata={"user": "Zoë"})
    sandbox.set_timeout(100)
    snapshot = sandbox.create_snapshot()
    sandbox.pause()
    sandbox.connect()
    sandbox.kill()
    Sandbox.delete_snapshot(snapshot.snapshot_id)

    events = events_of(server, sandbox.sandbox_id)
    assert kinds(events) == ["created", "updated", "checkpointed", "paused", "resumed", "killed"]
    _, updated, checkpointed, paused, _, killed = (event["eventData"] for event in events)
    assert all(event["eventData"]["sandbox_metadata"] == {"user": "Zoë"} for event in events)
    assert updated["set_timeout"] > events[1]["timestamp"]
    assert f"{checkpointed['snapshot_id']}:default" == snapshot.snapshot_id
    assert paused["execution"]["memory_mb"] == 2048
    assert killed["kill_reason"] == "request"
    runs = [event["sandboxExecutionId"] for event in events]
    assert len(set(runs[:4])) == len(set(runs[4:])) == 1 and runs[0] != runs[-1]

    assert events_of(server, sandbox.sandbox_id, orderAsc="false") == events[::-1]
    assert events_of(server, sandbox.sandbox_id, offset=2, limit=3) == events[2:5]
    types = ["sandbox.lifecycle.killed", "sandbox.lifecycle.created"]
    assert kinds(events_of(server, sandbox.sandbox_id, types=types)) == ["created", "killed"]
    assert server.api.get("/events/sandboxes", params={"limit": 6}).json() == events[::-1]


def test_forks_carry_their_lineage(server, sandbox, crucible):
    copies = forks_of(sandbox, 2)
    snapshot = crucible.snapshot(f"sbx_{copies[1].sandbox_id}")["id"]
    grandchild = crucible.fork(snapshot)[0]["id"].removeprefix("sbx_")
    crucible.delete(f"/snapshots/{snapshot}")

    forked = events_of(server, sandbox.sandbox_id)[-1]["eventData"]
    assert forked["fork_ids"] == [copy.sandbox_id for copy in copies]
    assert events_of(server, copies[1].sandbox_id)[0]["eventData"]["lineage"] == {
        "parent_sandbox_id": sandbox.sandbox_id,
        "snapshot_id": None,
        "index": 1,
        "generation": 1,
    }
    assert events_of(server, grandchild)[0]["eventData"]["lineage"] == {
        "parent_sandbox_id": copies[1].sandbox_id,
        "snapshot_id": snapshot.removeprefix("snap_"),
        "index": 0,
        "generation": 2,
    }


def test_an_expiry_gives_its_reason_to_its_own_team_only(server, sandbox):
    sandbox.set_timeout(0)
    wait_until(lambda: "killed" in kinds(events_of(server, sandbox.sandbox_id)))
    assert events_of(server, sandbox.sandbox_id)[-1]["eventData"]["kill_reason"] == "timeout"
    with api_of(server, new_key(server, own_team=True)) as stranger:
        assert stranger.get("/events/sandboxes").json() == []
        assert stranger.get(f"/events/sandboxes/{sandbox.sandbox_id}").json() == []


async def test_a_sandbox_that_a_restart_does_not_find_is_lost(isolation, images):
    copy_used_folder(isolation, folder := isolation.new_folder("lost") / "data")
    await (host := Host(folder, images)).start(on_stop="keep")
    try:
        user = host.new_user()
        sandbox = await user.new(metadata={"job": "7"})
        await host.stop()
        os.kill(json.loads(sandbox.trace)["pid"], signal.SIGKILL)
        await host.start()
        last, first = await host.core.events.read(host.core.authenticate(user.secret), sandbox.id)
    finally:
        await host.stop()
    assert (first.event_label, last.event_data["kill_reason"]) == ("create", "lost")
    assert last.event_data["sandbox_metadata"] == {"job": "7"}
    assert "while the server was down" in last.event_data["cause"]


@pytest.mark.parametrize("query", [{"limit": 101}, {"offset": -1}, {"types": "born"}])
def test_a_bad_query_is_named(server, query):
    assert next(iter(query)) in refusal(server.api.get("/events/sandboxes", params=query), 400)


def test_old_events_and_a_teams_excess_are_dropped(tmp_path):
    def row(team, position, time):
        name = f"{team}{time}"
        same = {"sandbox_id": "s", "kind": "k", "record": name, "webhook_ids": []}
        return {"id": name, "team_id": team, "position": position, "time": time, **same}

    with closing(Database(tmp_path)) as database:
        tables = EventTables(database)
        rows = [row("a", 1, 20), row("a", TEAM_BYTES + 1, 30), row("b", 1, 20), row("c", 1, 9)]
        with database.writing() as connection:
            append_events(connection, rows)
        tables.drop_older(10)
        kept = [tables.read(t, None, (), newest_first=True, offset=0, limit=9) for t in "abc"]
        assert [[row["record"] for row in rows] for rows in kept] == [["a30"], ["b20"], []]
