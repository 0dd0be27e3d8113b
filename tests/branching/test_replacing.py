"""Rollback and promote."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from e2b import NotFoundException, SandboxException, SandboxNotFoundException, Volume

from keiki import Sandbox
from tests.branching.support import PORT, fork, kinds, recall, remember, run, start_memory
from tests.durability.support import machines, pool
from tests.harness import wait_until
from tests.harness.callers import api_of, new_key


def over_http(server, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(PORT)}
    return httpx.get(server.url, headers=headers).text


def events(server, sandbox):
    return server.api.get(f"/events/sandboxes/{sandbox.sandbox_id}").json()


def test_rollback_returns_memory_and_files_under_the_same_handle(server, warm):
    snapshot, before = warm.create_snapshot(), warm.get_info()
    for word in "first", "second":
        remember(warm, word)
        warm.files.write("later", word)
        assert over_http(server, warm) == word
        sleeper = warm.commands.run("sleep 100", background=True)
        warm.rollback(snapshot)
        assert recall(warm) == over_http(server, warm) == "warm"
        assert not warm.files.exists("later")
        assert not warm.commands.list()
        with pytest.raises(SandboxException, match="was rolled back"):
            sleeper.wait()
    assert warm.get_info() == before
    assert snapshot.snapshot_id.startswith(events(server, warm)[0]["eventData"]["rolled_back_to"])


def test_rollback_takes_another_sandboxs_snapshot_or_one_of_files_only(warm):
    copy = fork(warm, envs={"WHO": "copy"})
    remember(warm, "source")
    warm.files.write("note", "kept")
    copy.rollback(warm.create_snapshot())
    assert recall(copy) == "source"
    assert run(copy, "echo $WHO $E2B_SANDBOX_ID $(hostname)").split() == [
        "copy",
        *[copy.sandbox_id] * 2,
    ]
    copy.rollback(warm.create_snapshot(mode="filesystem"))
    assert run(copy, "cat note; pgrep -c -f '^python3 -S memory' || true") == "kept0"


def test_a_paused_sandbox_is_rolled_back_and_stays_paused(warm):
    snapshot = warm.create_snapshot()
    remember(warm, "later")
    warm.pause()
    Sandbox.rollback(warm.sandbox_id, snapshot.snapshot_id)
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert warm.get_info().state == "paused"
    assert recall(warm.connect()) == "warm"


def test_refusals_leave_the_sandbox_as_it_was(server, warm):
    small = Sandbox.create(memory_mb=256)
    with pytest.raises(SandboxException, match=r"409.*only 256"):
        small.rollback(snapshot := warm.create_snapshot())
    with pytest.raises(NotFoundException, match="Snapshot 'nothing'"):
        warm.rollback("nothing")
    with pytest.raises(SandboxException, match=r"409.*not a fork"):
        warm.promote()
    copy, body = fork(warm), {"snapshotID": snapshot.snapshot_id}
    stranger = api_of(server, new_key(server, own_team=True))
    scoped = api_of(server, new_key(server, operations=["fork", "read"]))
    path = f"/sandboxes/{copy.sandbox_id}"
    for api, status in (stranger, 404), (scoped, 403):
        assert api.post(f"{path}/rollback", json=body).status_code == status
        assert api.post(f"{path}/promote").status_code == status
        assert api.post(f"{path}/map", json={"tasks": [{"cmd": "true"}]}).status_code == status
        assert api.get(f"{path}/diff").status_code == status
        assert api.delete(f"/lineage/{copy.sandbox_id}").status_code == status
    theirs = stranger.post("/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
    assert stranger.post(f"/sandboxes/{theirs}/rollback", json=body).status_code == 404
    for against in copy.sandbox_id, snapshot.snapshot_id:
        assert stranger.get(f"/sandboxes/{theirs}/diff?against={against}").status_code == 404
    assert [node["id"] for node in stranger.get("/lineage").json()] == [theirs]
    stranger.delete(f"/sandboxes/{theirs}")
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    warm.kill()
    with pytest.raises(SandboxException, match=r"409.*has ended"):
        copy.promote()
    assert recall(copy) == "warm"


def test_a_fork_takes_over_its_parent(server, warm):
    run(warm, "mkdir /etc/keiki; cd /etc/keiki; echo 'hostname >>/tmp/hook' >on-fork", user="root")
    run(warm, "cd /etc/keiki; sed -i '1i #!/bin/sh' on-fork; chmod +x on-fork", user="root")
    before = warm.get_info()
    copy = fork(warm, envs={"WHO": "copy"}, metadata={"arm": "a"}, allow_internet_access=False)
    assert copy.get_info().allow_internet_access is False
    remember(copy, "winner")
    copy.files.write("note", "won")
    warm.files.write("lost", "")
    grandchild = fork(copy)

    assert copy.promote().sandbox_id == warm.sandbox_id
    assert recall(warm) == over_http(server, warm) == "winner"
    assert run(warm, "echo $WHO $E2B_SANDBOX_ID $(hostname) $(cat /etc/hostname)").split() == [
        "copy",
        *[warm.sandbox_id] * 3,
    ]
    assert json.loads(warm.files.read("/run/keiki/identity.json"))["sandbox_id"] == warm.sandbox_id
    wait_until(lambda: warm.files.read("/tmp/hook").split()[-1] == warm.sandbox_id)
    assert kinds(warm.diff("/home")).keys() == {"/home/user/memory.py", "/home/user/note"}
    assert warm.get_info() == before
    with pytest.raises(SandboxNotFoundException):
        copy.promote()
    assert events(server, warm)[0]["eventData"]["promoted_from"] == copy.sandbox_id
    assert events(server, copy)[0]["eventData"]["kill_reason"] == "promoted"

    remember(grandchild, "heir")
    assert grandchild.promote().sandbox_id == warm.sandbox_id
    assert recall(warm) == "heir"


@pytest.mark.parametrize("paused", ["parent", "fork", "parent fork"])
def test_promote_keeps_the_parents_state(warm, paused):
    remember(copy := fork(warm), "winner")
    for name in paused.split():
        {"parent": warm, "fork": copy}[name].pause()
    copy.promote()
    assert warm.get_info().state == ("paused" if "parent" in paused else "running")
    assert recall(warm.connect()) == "winner"


def test_racing_calls_all_finish_and_leave_one_sandbox(server, warm):
    snapshot, copies = warm.create_snapshot(), warm.fork(300, 3)
    for copy in copies:
        remember(copy, copy.sandbox_id)
    calls = [*(copy.promote for copy in copies), lambda: warm.rollback(snapshot), warm.pause]
    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(lambda call: call(), calls))
    assert recall(warm.connect()) in {"warm", *(copy.sandbox_id for copy in copies)}
    assert [node.id for node in warm.lineage() if node.kind == "sandbox"] == [warm.sandbox_id]


def test_published_ports_follow(server, crucible):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    made = crucible.post("/sandboxes", json={"publish": [{"host_port": port, "guest_port": PORT}]})
    sandbox = Sandbox.connect(made.raise_for_status().json()["id"].removeprefix("sbx_"))
    start_memory(sandbox, "first")
    snapshot = sandbox.create_snapshot()
    remember(copy := fork(sandbox), "second")
    copy.promote()
    assert httpx.get(f"http://127.0.0.1:{port}").text == "second"
    sandbox.rollback(snapshot)
    assert httpx.get(f"http://127.0.0.1:{port}").text == "first"
    sandbox.kill_tree(snapshots=True)


def test_volumes_stay_and_a_failed_restore_changes_nothing(server):
    volume = Volume.create("branching")
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    start_memory(sandbox, "warm")
    snapshot = sandbox.create_snapshot()
    sandbox.files.write("/data/kept", "yes")
    sandbox.rollback(snapshot)
    assert sandbox.files.read("/data/kept") == "yes"
    assert kinds(sandbox.diff()).keys() == {"/home/user/memory.py"}

    # Two machines cannot hold one lock, so the restore fails while the fork runs.
    remember(copy := fork(sandbox), "copy")
    run(copy, "exec 3</data/kept; flock 3; setsid --fork sleep 100 >/dev/null 2>&1")
    with pytest.raises(SandboxException, match="is locked"):
        copy.promote()
    assert recall(sandbox) == over_http(server, sandbox) == "warm"
    assert recall(copy) == "copy"
    copy.pause()
    copy.promote()
    assert recall(sandbox) == "copy"
    sandbox.kill_tree(snapshots=True)
    Volume.destroy(volume.volume_id)


@pytest.mark.parametrize("rounds", [1, pytest.param(12, marks=pytest.mark.heavy)])
def test_a_crash_leaves_both_changes_or_neither(start_server, rounds):
    server = start_server("--spares=0", "--on-stop", "keep")
    parent = Sandbox.create(timeout=600, **server.sdk)
    start_memory(parent, "start")
    snapshot = parent.create_snapshot()

    def crash_during(call, when):
        with ThreadPoolExecutor(1) as threads:
            outcome = threads.submit(call)
            while not (outcome.done() or when()):
                pass
            server.stop(signal.SIGKILL)
            with suppress(Exception):
                outcome.result()
        server.start()
        return not outcome.exception()

    for number in range(rounds):
        # As the new machine appears, as an old one goes, and after the reply.
        for moment in "appears", "goes", "after":
            remember(parent, "parent")
            remember(copy := fork(parent), "fork")
            wait_until(lambda: len(machines(server)) == 2)
            known = {name for name, pids in machines(server).items() if pids}

            def reached(moment=moment, known=known):
                now = {name for name, pids in machines(server).items() if pids}
                return {"appears": now - known, "goes": known - now, "after": False}[moment]

            if number % 2:
                done = crash_during(lambda: parent.rollback(snapshot, retries=0), reached)
                assert recall(parent) in (("start",) if done else ("start", "parent"))
            else:
                done = crash_during(lambda: copy.promote(retries=0), reached)
                found = recall(parent), copy.is_running() and recall(copy)
                assert found in [("fork", False), *[("parent", "fork")] * (moment == "appears")]
            assert run(parent, "hostname") == parent.sandbox_id
            assert len(machines(server)) == len(server.sandbox_ids())
            copy.kill()
    assert kinds(parent.diff()) == {"/home/user/memory.py": "added"}

    server.restart()  # A snapshot is checked when it is next read.
    for image in pool(server).glob("shared/checkpoints/*/images/pstree.img"):
        image.write_bytes(b"damaged")
    remember(parent, "unharmed")
    with pytest.raises(SandboxException, match="damaged"):
        parent.rollback(snapshot)
    assert recall(parent) == over_http(server, parent) == "unharmed"
    parent.kill()


def test_a_fork_with_a_lock_on_a_volume_is_promoted_once_paused(server):
    volume = Volume.create("promoted-lock")
    with Sandbox.create(volume_mounts={"/data": volume}) as parent:
        copy = fork(parent)
        run(copy, "exec 3>/data/f; flock 3; setsid -f sleep 600 &>/dev/null")
        with pytest.raises(SandboxException, match=r"409.*'/data/f' is locked.*Pause it"):
            copy.promote()
        copy.pause()
        copy.promote()
        assert run(parent, "flock -n /data/f true || echo held") == "held"
    Volume.destroy(volume.volume_id)
