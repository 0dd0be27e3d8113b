"""The platform API: a sandbox's life, listing, snapshots, metrics and logs."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AsyncSandbox,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    Template,
    TimeoutException,
)

from tests.e2b.support import in_parallel, keyless, output, refusal
from tests.harness import wait_until

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def ids_in_pages(paginator):
    pages = []
    while paginator.has_next:
        pages.append([item.sandbox_id for item in paginator.next_items()])
    return pages


def test_create_inspect_and_kill(server):
    sandbox = Sandbox.create(timeout=100, envs={"A": "b c"}, cpu_count=1, memory_mb=256)
    info = sandbox.get_info()
    assert (info.state, info.template_id) == ("running", "base")
    assert (info.cpu_count, info.memory_mb) == (1, 256)
    assert round((info.end_at - info.started_at).total_seconds()) == 100
    assert output(sandbox, "echo $A $E2B_SANDBOX $E2B_TEMPLATE_ID") == "b c true base\n"
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()


async def test_the_async_sdk_forks_and_streams(server):
    source = await AsyncSandbox.create()
    await source.files.write("state", "before")
    (copy,) = await source.fork(timeout=100)
    pieces = []
    await copy.commands.run("cat state", on_stdout=pieces.append)
    assert "".join(pieces) == "before"


def test_listing_filters_and_pages(server):
    awkward = {"a b&c=%41+é": "x=y&z %2F+"}
    first, second, third = (Sandbox.create(metadata=awkward) for _ in range(3))
    Sandbox.create(metadata={"a b&c=%41+é": "other"})
    second.pause()
    one, two, three = first.sandbox_id, second.sandbox_id, third.sandbox_id

    def pages(limit=None, order=None, **query):
        query = SandboxQuery(metadata=awkward, **query)
        return ids_in_pages(Sandbox.list(query=query, limit=limit, order=order))

    assert pages(limit=2) == [[three, two], [one]]
    assert pages(limit=1, order="asc") == [[one], [two], [three]]
    assert pages(state=[SandboxState.PAUSED]) == [[two]]
    assert pages(state=[SandboxState.PAUSED, SandboxState.RUNNING]) == [[three, two, one]]
    assert pages(started_after=third.get_info().started_at) == [[three]]
    assert pages(template="another") == [[]]


def test_a_listing_counts_the_running_matches_of_all_its_pages(server):
    *_, paused = (Sandbox.create(metadata={"counted": "yes"}) for _ in range(3))
    paused.pause()

    def total(**query):
        reply = server.api.get("/v2/sandboxes", params={"metadata": "counted=yes", **query})
        return reply.headers.get("X-Total-Running")

    assert (total(limit=1), total(state="running"), total(state="paused")) == ("2", "2", None)


def test_connect_only_extends_and_set_timeout_may_shorten(server, sandbox):
    end = sandbox.get_info().end_at
    sandbox.connect(timeout=10)
    server.api.post(f"/sandboxes/{sandbox.sandbox_id}/refreshes").raise_for_status()
    assert sandbox.get_info().end_at == end
    sandbox.connect(timeout=1000)
    assert sandbox.get_info().end_at > end
    sandbox.set_timeout(100)
    assert sandbox.get_info().end_at < end


def test_a_pause_keeps_processes_unless_told_not_to(server, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.files.write("state", "kept")
    boot = sandbox.files.read(BOOT_ID)
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert server.api.get(path).json()["pauseMode"] == "full"
    with pytest.raises(TimeoutException, match="paus"):
        cat.wait()
    with pytest.raises(TimeoutException, match="paused"):
        sandbox.files.read("state")

    assert server.api.post(f"/v2{path}/connect").status_code == 201
    assert server.api.post(f"/v2{path}/connect").status_code == 200
    refusal(server.api.post(f"{path}/resume"), 409)
    assert [process.pid for process in sandbox.commands.list()] == [cat.pid]
    assert sandbox.files.read(BOOT_ID) == boot

    sandbox.pause(mode="filesystem")
    assert server.api.get(path).json()["pauseMode"] == "filesystem"
    assert server.api.post(f"{path}/resume", json={"timeout": 300}).status_code == 201
    assert sandbox.commands.list() == []
    assert sandbox.files.read(BOOT_ID) != boot
    assert sandbox.files.read("state") == "kept"


def test_a_timeout_may_pause_and_only_traffic_with_the_token_wakes(server):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.set_timeout(0)
    wait_until(lambda: sandbox.get_info().state == "paused")
    with keyless(server, {"E2b-Sandbox-Id": sandbox.sandbox_id}) as stranger:
        refusal(stranger.get("/health"), 502)
        assert stranger.post("/process.Process/List").status_code == 401
    assert sandbox.get_info().state == "paused"
    assert output(sandbox, "echo awake") == "awake\n"
    assert sandbox.get_info().end_at > datetime.now(UTC) + timedelta(seconds=200)


def test_retention_dates_a_paused_sandbox(sandbox):
    sandbox.set_paused_retention(3600)
    assert sandbox.get_info().paused_expires_at is None
    sandbox.pause()
    left = sandbox.get_info().paused_expires_at - datetime.now(UTC)
    assert timedelta(minutes=50) < left <= timedelta(hours=1)
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None


def test_expiry_fails_a_running_command_and_the_log_says_why(server, sandbox):
    command = sandbox.commands.run("sleep 600", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(TimeoutException, match=r"timeout.*end of life"):
        command.wait()
    logs = server.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").json()
    assert any("timeout" in json.loads(log["line"])["message"] for log in logs["logs"])


def test_snapshots_are_templates_that_outlive_their_source(sandbox):
    sandbox.files.write("state", "first")
    plain = sandbox.create_snapshot()
    sandbox.create_snapshot(name="job")
    sandbox.files.write("state", "second")
    named = sandbox.create_snapshot(name="job")
    sandbox.kill()

    listed = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items()
    assert listed == [named, plain]
    assert Sandbox.list_snapshots(name="job").next_items() == [named]
    assert Template.exists("job")
    assert Template.exists("base")
    assert Sandbox.create(plain.snapshot_id).files.read("state") == "first"
    child = Sandbox.create("job")
    for snapshot in listed:
        assert Sandbox.delete_snapshot(snapshot.snapshot_id)
        assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert child.files.read("state") == "second"
    assert not Template.exists("job")
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create("job")


def test_metrics_and_logs(server, sandbox, envd):
    sample = sandbox.get_metrics()[-1]
    assert 0 < sample.mem_used < sample.mem_total == 2 << 30
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []
    assert envd.get("/metrics").json()["mem_total"] == sample.mem_total
    query = {"sandbox_ids": f"{sandbox.sandbox_id},missing"}
    latest = server.api.get("/sandboxes/metrics", params=query).json()["sandboxes"]
    assert list(latest) == [sandbox.sandbox_id]

    sandbox.commands.run("echo $((6 * 7))out")
    sandbox.commands.run("echo $((6 * 7))err >&2")

    def search(**query):
        reply = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs", params=query)
        return [entry["message"].strip() for entry in reply.json()["logs"]]

    assert search(search="42out") == ["42out"]
    assert search(level="warn") == ["42err"]
    assert search(direction="backward") == search()[::-1]


def test_a_hundred_creates_at_once_each_run_a_command(server):
    def create_and_run(number):
        sandbox = Sandbox.create(retries=0)
        assert output(sandbox, f"echo {number}") == f"{number}\n"
        sandbox.kill()
        return sandbox.sandbox_id

    assert len(set(in_parallel(create_and_run, range(100), threads=100))) == 100


def test_one_idempotency_key_makes_one_sandbox(server):
    before = server.sandbox_ids()
    made = in_parallel(lambda _: Sandbox.create(idempotency_key="job-1").sandbox_id, range(3))
    assert len(set(made)) == 1
    assert server.sandbox_ids() - before == set(made)
    with pytest.raises(SandboxException, match="409"):
        Sandbox.create(idempotency_key="job-1", metadata={"a": "different request"})


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/sandboxes", {"iam": {"tokens": {"aws": {}}}}),
        ("GET", "/api-keys", {}),
    ],
)
def test_missing_features_say_so(server, method, path, body):
    reply = server.api.request(method, path, json={"templateID": "base", **body})
    assert "not supported" in refusal(reply, 501)


def test_traffic_for_a_guests_port_does_not_reach_the_api(server):
    port = {"E2b-Sandbox-Port": "8000"}
    assert "E2b-Sandbox-Id" in refusal(server.api.get("/v2/sandboxes", headers=port), 400)
    named = {**port, "E2b-Sandbox-Id": "abcdefghijklm"}
    for headers in (named, {"Host": "8000-abcdefghijklm.localhost"}):
        refusal(server.api.get("/v2/sandboxes", headers=headers), 502)


def test_bad_requests_name_their_cause(server):
    post = server.api.post
    assert "templateID" in refusal(post("/v2/sandboxes", json={}), 400)
    assert "limit" in refusal(post("/v2/sandboxes", content=b" " * (2 << 20)), 400)
    bad_variable = {"templateID": "base", "envVars": {"A=B": ""}}
    assert "A=B" in refusal(post("/v2/sandboxes", json=bad_variable), 400)
    for name in ("state", "limit", "metadata", "startedAfter", "nextToken"):
        message = refusal(server.api.get("/v2/sandboxes", params={name: "x"}), 400)
        assert name in message or "token" in message
    refusal(server.api.get("/nowhere"), 404)
    refusal(server.api.put("/v2/sandboxes"), 405)
