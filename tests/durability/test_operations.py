"""Reboots, settings, logs, metrics and `keiki df`."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from keiki.engine.container.linux import boot_id
from tests.durability import support
from tests.harness import Server, keiki, wait_until
from tests.harness.server import KEIKI


def test_a_host_crash_keeps_what_was_stored_and_names_what_ran(keeper, client, isolation):
    running, secret = client.witness()
    client.shell(running, "echo written >/tmp/file")
    (paused,) = client.fork(running)
    client.pause(paused)
    snapshot = client.snapshot(running)

    # A copy of the mounted pool's image lacks what has not reached the disk, as after a power cut.
    after = Server(isolation, "--spares=0", fresh=True)
    keeper.process.send_signal(signal.SIGSTOP)
    subprocess.run(["cp", "-a", "--reflink", keeper.data_dir, after.data_dir], check=True)
    keeper.process.send_signal(signal.SIGCONT)
    with closing(sqlite3.connect(after.data_dir / "keiki.db")) as database, database:
        database.execute("update sandboxes set record = replace(record, ?, 'old')", [boot_id()])

    rebooted = support.Client(after.start())
    assert rebooted.state(running) is None
    assert "the host restarted while it was running" in rebooted.log(running)
    rebooted.resume(paused)
    for sandbox in paused, rebooted.create(templateID=snapshot):
        assert rebooted.ask(sandbox) == secret
        assert rebooted.shell(sandbox, "cat /tmp/file") == "written"

    # The two folders share the host. One keeps off the other's user IDs even while that is down.
    owners = support.owners(keeper)
    keeper.stop(signal.SIGKILL)
    rebooted.fork(paused, 6)
    assert owners.isdisjoint(support.owners(after))
    assert after.cli("stop", "--kill").stdout == "Stopped. Sandboxes killed: 8\n"
    assert after.process.wait(30) == 0
    assert keeper.cli("stop", "--kill").stdout == "Stopped. Sandboxes killed: 1\n"


def test_stop_with_pause_parks_everything_until_it_is_used(keeper, client):
    source, secret = client.witness()
    kept_paused, expiring = client.fork(source, 2)
    sandbox = Sandbox.create(timeout=1000, **keeper.sdk)
    sandbox.files.write("/tmp/file", "kept")
    group = support.cgroup(keeper)
    assert keeper.cli("stop", "--pause").stdout == "Stopped. Sandboxes parked: 4\n"
    assert keeper.process.wait(30) == 0
    assert not group.exists()

    keeper.start()
    assert client.state(source) == "paused"
    assert client.ask(source) == secret
    assert sandbox.files.read("/tmp/file") == "kept"
    keeper.api.post(f"/sandboxes/{expiring}/timeout", json={"timeout": 0}).raise_for_status()
    wait_until(lambda: "its timeout ran out" in client.log(expiring))
    client.pause(kept_paused)
    reply = keeper.crucible.post(f"/sandboxes/sbx_{kept_paused}/exec", json={"cmd": ["true"]})
    assert reply.status_code == 409


@pytest.mark.parametrize("comes_up", [True, False])
def test_stop_with_pause_waits_for_a_server_that_is_not_ready(keeper, client, comes_up):
    """As when a host is rebooted just after the service was restarted."""
    sandbox, secret = client.witness()
    # To other commands, a server that holds the folder and has no address is one that is starting.
    address = keeper.data_dir / "server.json"
    hidden = address.rename(address.with_suffix(".hidden"))
    argv = [*KEIKI, "stop", "--pause", "--data-dir", keeper.data_dir]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as stop:
        first_line = stop.stderr.readline()
        if comes_up:
            hidden.rename(address)
        else:
            keeper.stop(signal.SIGKILL)
        assert first_line.startswith("Waiting for a server")
        assert stop.communicate()[0] == "Stopped. Sandboxes parked: 1\n"
    keeper.process.wait(30)
    keeper.start()
    assert client.state(sandbox) == "paused"
    assert client.ask(sandbox) == secret


def test_a_snapshot_with_a_time_to_live_is_deleted(keeper, client):
    source = client.create()
    lasting, _ = client.snapshot(source, ttl=1000), client.snapshot(source, ttl=1)
    made = keeper.crucible.post(f"/sandboxes/sbx_{source}/snapshot?ttl_s=1").json()
    assert made["expires_at"] > made["created_at"]
    wait_until(lambda: client.snapshots() == {lasting})
    assert keeper.api.post(f"/sandboxes/{source}/snapshots", json={"ttl": 0}).status_code == 400


def test_df_and_metrics_tell_shared_from_private(keeper, client):
    source, _ = client.witness(32)
    lean, heavy = client.fork(source, 2)
    client.ask(heavy, grow_mib=16)
    client.shell(heavy, "head -c 8M /dev/urandom >/tmp/file")
    report = json.loads(keeper.cli("df", "--json").stdout)
    rows = {item["id"]: item for item in report["items"]}
    assert rows[lean]["memory_bytes"] < 8 << 20 < 16 << 20 < rows[heavy]["memory_bytes"]
    assert rows[lean]["disk_bytes"] < 1 << 20 < 8 << 20 <= rows[heavy]["disk_bytes"]
    assert 32 << 20 < report["memory_shared_bytes"] < 64 << 20
    assert report["disk_used_bytes"] < (keeper.data_dir / "pool.xfs").stat().st_blocks * 512 * 1.2
    assert heavy in keeper.cli("df").stdout

    families = text_string_to_metric_families(keeper.crucible.get("/metrics").text)
    series = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert 32 << 20 < series["keiki_memory_bytes", "shared"] < 64 << 20
    assert series["keiki_memory_bytes", "private"] > 48 << 20
    assert series["keiki_engine_phase_seconds_count", "dump"] > 0
    assert ("keiki_operation_failures_total", "capacity", "fork") in series


def test_a_file_sets_flags_and_logs_carry_request_ids(start_server, tmp_path, monkeypatch):
    file = tmp_path / "keiki.toml"
    file.write_bytes(b'\xef\xbb\xbfLog_Format = "json"\r\n\r\nmax_sandboxes = 5\r\n')
    monkeypatch.setenv("KEIKI_MAX_SANDBOXES", "1")
    server = start_server("--config", file)
    body = {"templateID": "base"}
    first = server.api.post("/v2/sandboxes", json=body, headers={"X-Request-ID": "mine-1"})
    second = server.api.post("/v2/sandboxes?x=secret", json=body, headers={"X-Request-ID": "a b"})
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [(x["request_id"], x["path"], x["status"]) for x in lines if "status" in x] == [
        ("mine-1", "/v2/sandboxes", 201),
        (second.headers["X-Request-ID"], "/v2/sandboxes", 503),
    ]
    assert (first.headers["X-Request-ID"], len(second.headers["X-Request-ID"])) == ("mine-1", 16)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_sandbox = 3", "unknown setting 'max_sandbox'"),
        ("port = 70000", "65535"),
        ("port = ", "line 1"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (file := tmp_path / "keiki.toml").write_text(f"{text}\n")
    done = keiki("serve", "--config", file, check=False)
    assert done.returncode != 0
    assert cause in done.stderr
