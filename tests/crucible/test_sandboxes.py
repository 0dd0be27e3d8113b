"""Sandboxes and snapshots, from create to delete."""

import re

import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from tests.crucible.support import UNKNOWN_SANDBOX, assert_refused, listed, shell
from tests.harness import Crucible, wait_until


def test_health_needs_no_key(server):
    assert Crucible(server.crucible_url).get("/healthz").json() == {"status": "ok"}


def test_metrics_are_prometheus_text(crucible):
    assert list(text_string_to_metric_families(crucible.get("/metrics").text))


@pytest.mark.parametrize("body", [b"", b'{"vcpus": 0, "memory_mib": -1, "network": {}, "x": 1}'])
def test_create_with_defaults_then_delete(crucible, body):
    reply = crucible.post("/sandboxes", content=body)
    assert reply.status_code == 201
    sandbox = reply.json()
    assert set(sandbox) == {"id", "vcpus", "memory_mib", "workdir", "created_at"}
    assert re.fullmatch("sbx_[0-9a-v]{13}", sandbox["id"])
    assert (sandbox["vcpus"], sandbox["memory_mib"]) == (1, 512)
    path = f"/sandboxes/{sandbox['id']}"
    assert crucible.get(path).json() == sandbox
    assert sandbox in crucible.get("/sandboxes").json()["sandboxes"]
    assert crucible.delete(path).status_code == 204
    assert sandbox["id"] not in listed(crucible)
    assert_refused(crucible.delete(path), 404, code="not_found")


def test_profile_and_size_apply(crucible):
    assert crucible.get("/profiles").json() == {"profiles": ["base"]}
    sandbox = crucible.create(profile="base", vcpus=2, memory_mib=128)
    assert (sandbox["profile"], sandbox["vcpus"], sandbox["memory_mib"]) == ("base", 2, 128)
    result = crucible.exec(sandbox["id"], "python3", "-c", "b'x' * (300 << 20)")
    assert (result.exit_code, result.exit["oom_killed"]) == (-1, True)


def test_oom_killed_means_that_the_limit_killed_it(crucible):
    box = crucible.create(memory_mib=128)["id"]
    # With this in the background, a victim is far smaller than the limit.
    hold = "import os, time; a = b'x' * 42000000; os.closerange(1, 3); os.fork() or time.sleep(99)"
    crucible.exec(box, "python3", "-Sc", hold)
    hog = ["python3", "-Sc", "b'x' * (100 << 20)"]
    assert crucible.exec(box, *hog).exit["oom_killed"]
    result = crucible.exec(box, "sh", "-c", "kill -9 $$").exit
    assert (result["signal"], "oom_killed" in result) == ("SIGKILL", False)
    service = f"/sandboxes/{box}/service"
    crucible.put(service, json={"cmd": hog})
    crucible.post(f"{service}/start")
    wait_until(lambda: "last_exit" in crucible.get(service).json())
    assert crucible.get(service).json()["last_exit"]["oom_killed"]


def test_a_lifetime_ends_it(crucible):
    path = f"/sandboxes/{crucible.create(timeout_s=1)['id']}"
    wait_until(lambda: crucible.get(path).status_code == 404)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"vcpus": 33}, 400, "32"),
        ({"memory_mib": 65537}, 400, "65536"),
        ({"disk_bytes": 2**70}, 400, "disk"),
        ({"timeout_s": 2**70}, 400, "timeout_s"),
        ({"profile": "cobol"}, 400, "cobol"),
        ({"pull": "sometimes"}, 400, "pull"),
        ({"image": {}}, 400, "path and oci"),
        ({"image": {"path": "/a", "oci": "b"}}, 400, "path and oci"),
        ({"network": {"enabled": True}}, 400, "allowlist"),
        ({"network": {"full_egress": True}}, 400, "enabled"),
        ({"network": {"enabled": True, "allowlist": ["*"]}}, 400, "allowlist.0"),
        ({"network": {"enabled": True, "allowlist_cidr": ["::/0"]}}, 400, "allowlist_cidr.0"),
        ({"volumes": [{"name": "data", "path": "mnt"}]}, 400, "volumes.0.path"),
        ({"service": {"cmd": []}}, 400, "service.cmd"),
        ({"env": {"A": "1"}}, 400, "service"),
        ({"image": {"oci": "Alpine"}}, 400, "not an image"),
        ({"publish_all": True}, 400, "publish_all"),
        ({"boot_args": "quiet"}, 501, "boot_args"),
    ],
)
def test_a_create_that_cannot_be_honoured_is_refused(crucible, body, status, cause):
    before = listed(crucible)
    assert_refused(crucible.post("/sandboxes", json=body), status, cause)
    assert listed(crucible) == before


@pytest.mark.parametrize(
    ("method", "path", "feature"),
    [
        ("POST", "/apps", "apps"),
        ("GET", "/apps/web/logs", "apps"),
        ("GET", f"/sandboxes/{UNKNOWN_SANDBOX}/capture", "packet capture"),
        ("GET", "/admin/backup", "backups"),
        ("POST", "/volumes/data/backups", "backups"),
        ("POST", "/volumes/data/shred", "encryption"),
        ("POST", "/volumes/rewrap", "encryption"),
        ("GET", "/registry/credentials", "registry credentials"),
    ],
)
def test_missing_features_say_so(crucible, method, path, feature):
    assert_refused(crucible.request(method, path), 501, feature)


def test_every_route_tells_a_malformed_id_from_an_unknown_one(crucible):
    for path, operations in crucible.get("/openapi.json").json()["paths"].items():
        if "{id}" not in path or path.endswith("{id}/logs"):
            continue
        unknown = UNKNOWN_SANDBOX.replace("sbx", "snap" if "/snapshots" in path else "sbx")
        for method in operations:
            options = {"json": {"cmd": ["true"]}, "params": {"path": "/tmp"}}
            assert_refused(crucible.request(method, path.format(id="0a"), **options), 400, "id")
            assert_refused(crucible.request(method, path.format(id=unknown), **options), 404)


def test_sleep_and_wake(crucible):
    sandbox_id = crucible.create(service={"cmd": ["sleep", "600"]})["id"]
    path = f"/sandboxes/{sandbox_id}"
    pid = shell(crucible, sandbox_id, "pgrep -x sleep")
    assert_refused(crucible.post(f"{path}/wake"), 409, code="not_asleep")
    assert crucible.post(f"{path}/sleep").json() == {"id": sandbox_id, "state": "asleep"}
    assert sandbox_id in listed(crucible)
    assert_refused(crucible.post(f"{path}/sleep"), 409, code="not_running")
    assert_refused(crucible.post(f"{path}/exec", json={"cmd": ["true"]}), 409, code="not_running")
    (fork,) = crucible.fork(crucible.snapshot(sandbox_id)["id"])
    assert crucible.post(f"{path}/wake").json() == {"id": sandbox_id, "state": "running"}
    for each in (sandbox_id, fork["id"]):
        assert shell(crucible, each, "pgrep -x sleep") == pid


def test_a_snapshot_outlives_its_source(crucible):
    source = crucible.create(memory_mib=256)["id"]
    snapshot = crucible.snapshot(source)
    assert re.fullmatch("snap_[0-9a-v]{13}", snapshot["id"])
    assert (snapshot["source_id"], snapshot["vcpus"], snapshot["memory_mib"]) == (source, 1, 256)
    crucible.delete(f"/sandboxes/{source}")
    path = f"/snapshots/{snapshot['id']}"
    assert crucible.get(path).json() == snapshot
    assert crucible.get("/snapshots").json()["snapshots"][-1] == snapshot
    assert crucible.delete(path).status_code == 204
    assert_refused(crucible.delete(path), 404, code="snapshot_not_found")


def test_both_listeners_show_the_same_sandboxes_and_snapshots(server, crucible, sandbox):
    mine = crucible.create()["id"]
    assert listed(crucible) == {f"sbx_{each}" for each in server.sandbox_ids()}
    assert {mine, f"sbx_{sandbox.sandbox_id}"} <= listed(crucible)

    sandbox.files.write("/tmp/note", "from e2b")
    snapshot_id = sandbox.create_snapshot().snapshot_id.partition(":")[0]
    (fork,) = crucible.fork(f"snap_{snapshot_id}")
    assert shell(crucible, fork["id"], "cat /tmp/note") == "from e2b"

    shell(crucible, mine, "printf 'from crucible' > /tmp/note")
    copy = Sandbox.create(crucible.snapshot(mine)["id"].removeprefix("snap_"))
    assert copy.files.read("/tmp/note") == "from crucible"

    assert Sandbox.kill(mine.removeprefix("sbx_"))
    assert crucible.delete(f"/sandboxes/sbx_{sandbox.sandbox_id}").status_code == 204
    assert mine not in listed(crucible)
    assert not sandbox.is_running()
