"""POST /sandboxes/{sandboxID}/fork."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import CommandExitException, Sandbox, SandboxNotFoundException, ServiceBusyException

from tests.e2b.support import (
    address,
    call_stream,
    forks_of,
    in_parallel,
    keyless,
    output,
    refusal,
    start_post,
)
from tests.harness import wait_until

# Holds a descriptor and a shared mapping, and writes each line that it is sent through both.
HOLDER = """
import mmap, os, sys
descriptor = os.open("/home/user/held", os.O_RDWR | os.O_CREAT)
backing = os.open("/home/user/mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(backing, 13)
mapping = mmap.mmap(backing, 13)
for line in sys.stdin.buffer:
    os.pwrite(descriptor, line[:13], 0)
    mapping[:] = line[:13]
    with open("/home/user/done", "wb") as done:
        done.write(line[:13])
"""
TRACED = """
import ctypes, os, time
if os.fork() == 0:
    assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0
    open("traced", "w").close()
time.sleep(600)
"""
NAMES = "/home/user/name /tmp/name /etc/name /dev/shm/name"


def fork(server, sandbox_id, **body):
    return server.api.post(f"/sandboxes/{sandbox_id}/fork", json=body)


def test_a_hundred_copies_each_answer_as_themselves(server, sandbox):
    sandbox.files.write("state", "before\n")
    reply = fork(server, sandbox.sandbox_id, count=100, timeout=300)
    assert reply.status_code == 201
    assert [list(entry) for entry in reply.json()] == [["sandbox"]] * 100
    copies = [entry["sandbox"] for entry in reply.json()]
    script = "cat state /proc/sys/kernel/hostname /etc/machine-id; echo $E2B_SANDBOX_ID"

    with keyless(server) as client:

        def ask(copy):
            start = {"process": {"cmd": "sh", "args": ["-c", script]}}
            events, _ = call_stream(client, "process.Process/Start", start, headers=address(copy))
            data = [event["event"]["data"]["stdout"] for event in events[1:-1]]
            return b"".join(map(base64.b64decode, data)).decode().split()

        answers = [*in_parallel(ask, copies), ask(sandbox)]
    states, hostnames, machine_ids, ids = zip(*answers, strict=True)
    assert set(states) == {"before"}
    assert list(ids) == [*(copy["sandboxID"] for copy in copies), sandbox.sandbox_id]
    assert len(set(ids)) == len(set(hostnames)) == len(set(machine_ids)) == 101
    assert len({copy["envdAccessToken"] for copy in copies}) == 100
    in_parallel(lambda copy: server.api.delete(f"/sandboxes/{copy['sandboxID']}"), copies)


def test_the_default_is_one_copy_for_15_seconds_and_the_source_is_untouched(server):
    source = Sandbox.create(
        timeout=200, metadata={"job": "7"}, envs={"A": "b"}, lifecycle={"on_timeout": "pause"}
    )
    before = server.api.get(f"/sandboxes/{source.sandbox_id}").json()
    asked = datetime.now(UTC)
    reply = server.api.post(f"/sandboxes/{source.sandbox_id}/fork")
    answered = datetime.now(UTC)
    assert reply.status_code == 201
    (entry,) = reply.json()
    assert {"templateID", "sandboxID", "clientID", "envdVersion"} <= set(entry["sandbox"])
    info = Sandbox.get_info(entry["sandbox"]["sandboxID"])
    assert asked <= info.end_at - timedelta(seconds=15) <= answered
    assert (info.template_id, info.metadata) == ("base", {"job": "7"})
    assert info.lifecycle["on_timeout"] == "pause"
    assert output(Sandbox.connect(info.sandbox_id), "echo $A") == "b\n"
    assert server.api.get(f"/sandboxes/{source.sandbox_id}").json() == before


def test_a_timeout_of_zero_expires_at_once(server, sandbox):
    (entry,) = fork(server, sandbox.sandbox_id, timeout=0).json()
    wait_until(lambda: entry["sandbox"]["sandboxID"] not in server.sandbox_ids())


def test_refusals_have_the_specified_bodies(server, sandbox):
    assert refusal(fork(server, "Not_An_ID"), 400) == "Invalid sandbox ID"
    assert refusal(fork(server, "sandboxid"), 404) == (
        "Sandbox \"sandboxid\" doesn't exist or you don't have access to it"
    )
    for field, value in [("count", 0), ("count", 101), ("count", "2"), ("timeout", -1)]:
        assert field in refusal(fork(server, sandbox.sandbox_id, **{field: value}), 400)
    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    assert "JSON" in refusal(server.api.post(path, content=b"{"), 400)
    with keyless(server) as client:
        assert refusal(client.post(path), 401) == "authorization header is missing"
        refusal(client.post(path, headers={"X-API-Key": "e2b_" + "0" * 40}), 401)
    sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.fork()


def test_a_source_cannot_be_forked_while_pausing_but_can_once_paused(server, sandbox):
    sandbox.files.write("state", "kept")
    message = f"Sandbox '{sandbox.sandbox_id}' cannot be forked while in 'pausing' state"

    def conflict():
        sandbox.connect()
        with start_post(server, f"/sandboxes/{sandbox.sandbox_id}/pause", key, b"") as pausing:
            reply = fork(server, sandbox.sandbox_id, timeout=0)
            assert b" 204 " in pausing.recv(100)
        return reply.status_code != 201 and refusal(reply, 409)

    key = {"X-API-Key": server.key}
    assert wait_until(conflict) == message
    (copy,) = forks_of(sandbox, 1)
    assert copy.files.read("state") == "kept"
    assert sandbox.get_info().state == "paused"


def test_a_token_opens_only_its_own_sandbox(server, sandbox):
    family = [address(member) for member in (sandbox, *forks_of(sandbox, 2))]
    with keyless(server) as client:
        for target in family:
            for holder in family:
                headers = {**target, "X-Access-Token": holder["X-Access-Token"]}
                reply = client.post("/process.Process/List", headers=headers)
                assert reply.status_code == (200 if holder is target else 401)


def test_concurrent_forks_succeed_and_the_sources_stream_has_no_gap(sandbox):
    counting = "i=0; until [ -e stop ]; do echo $((i+=1)); sleep 0.002; done"
    counter = sandbox.commands.run(counting, background=True)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(counter.wait)
        try:
            in_parallel(lambda _: forks_of(sandbox, 1), range(3))
        finally:
            sandbox.files.write("stop", "")
        numbers = list(map(int, result.result().stdout.split()))
    assert numbers == list(range(1, max(numbers) + 1))


def test_copies_write_to_the_same_names_without_seeing_each_other(sandbox):
    sandbox.files.write("holder.py", HOLDER)
    holder = sandbox.commands.run("python3 holder.py", background=True, stdin=True)

    def write(member):
        member.commands.run(f"printf {member.sandbox_id} | tee {NAMES}", user="root")
        member.commands.send_stdin(holder.pid, member.sandbox_id + "\n")
        wait_until(lambda: output(member, "cat done || true") == member.sandbox_id)

    write(sandbox)
    copies = forks_of(sandbox, 10)
    in_parallel(write, copies)
    for member in (sandbox, *copies):
        assert output(member, f"cat {NAMES} held mapped") == member.sandbox_id * 6


def test_background_work_goes_on_under_the_same_pids(sandbox):
    run = sandbox.commands.run
    run("exec python3 -uc 'import time\nwhile 1: print(); time.sleep(.01)' >count", background=True)
    run("nohup python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &")
    pipeline = run("cat | tr a-z A-Z | cat", background=True, stdin=True)
    cat = run("cat", background=True, stdin=True)
    fetch = "curl -so /dev/null -w '%{http_code}' 127.0.0.1:8000 || true"
    wait_until(lambda: output(sandbox, fetch) == "200")

    def processes(member):
        table = [line.split() for line in output(member, "ps -eo pid=,s=,comm=").splitlines()]
        assert "Z" not in [state for _, state, _ in table]
        return [(pid, name) for pid, _, name in table if name != "ps"]

    def check(copy):
        assert processes(copy) == before
        counted = copy.files.get_info("count").size
        wait_until(lambda: copy.files.get_info("count").size > counted)
        assert output(copy, fetch) == "200"
        for command, expected in ((cat, copy.sandbox_id), (pipeline, copy.sandbox_id.upper())):
            handle = copy.commands.connect(command.pid)
            handle.send_stdin(copy.sandbox_id)
            handle.close_stdin()
            assert handle.wait().stdout == expected

    before = processes(sandbox)
    in_parallel(check, [*forks_of(sandbox, 5), sandbox])


def test_killing_the_source_in_mid_fork_leaves_only_what_was_returned(server):
    for wait_for_a_copy in (False, True):
        before = server.sandbox_ids()
        source = Sandbox.create(timeout=300)
        with ThreadPoolExecutor() as pool:
            forking = pool.submit(fork, server, source.sandbox_id, count=8, timeout=300)
            known = before | {source.sandbox_id}
            while wait_for_a_copy and not forking.done() and server.sandbox_ids() == known:
                pass
            source.kill()
        reply = forking.result()
        assert reply.status_code in ((201,) if wait_for_a_copy else (201, 404, 409)), reply.text
        entries = reply.json() if reply.status_code == 201 else []
        returned = {entry["sandbox"]["sandboxID"] for entry in entries}
        assert server.sandbox_ids() - before == returned
        for sandbox_id in returned:
            assert output(Sandbox.connect(sandbox_id), "echo up") == "up\n"


def test_a_client_that_drops_in_mid_fork_leaves_no_copies(server, sandbox):
    def guests():
        found = subprocess.run(["pgrep", "-cf", f"^{marker} "], capture_output=True, check=False)
        return int(found.stdout)

    marker = f"marker-{sandbox.sandbox_id}"
    sandbox.commands.run(f"exec -a {marker} sleep 600", background=True, timeout=0)
    before, running = server.sandbox_ids(), wait_until(guests)
    body = json.dumps({"count": 100, "timeout": 300}).encode()
    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    with start_post(server, path, {"X-API-Key": server.key}, body):
        wait_until(lambda: guests() > running, "the first copy")
    wait_until(lambda: guests() == running and server.sandbox_ids() == before, "the copies to go")
    assert output(sandbox, "echo up") == "up\n"
    assert len(forks_of(sandbox, 1)) == 1


def test_a_failed_checkpoint_is_a_500_and_spares_the_source(server, sandbox):
    # A process has one tracer at most, so CRIU cannot seize a child that asks for its parent.
    sandbox.files.write("traced.py", TRACED)
    traced = sandbox.commands.run("python3 traced.py", background=True)
    wait_until(lambda: sandbox.files.exists("traced"))
    before = server.sandbox_ids()
    reply = fork(server, sandbox.sandbox_id, count=2)
    assert refusal(reply, 500).startswith("Error forking sandbox")
    assert reply.json()["error_code"] == "internal_server_error"
    assert server.sandbox_ids() == before
    assert traced.kill()
    with pytest.raises(CommandExitException):
        traced.wait()
    assert len(forks_of(sandbox, 1)) == 1


def test_copies_past_the_servers_room_fail_alone(start_server):
    server = start_server("--max-sandboxes", 4)
    source = Sandbox.create(**server.sdk)
    reply = fork(server, source.sandbox_id, count=5, timeout=300)
    assert reply.status_code == 201
    assert sorted(map(list, reply.json())) == [["error"]] * 2 + [["sandbox"]] * 3
    errors = [entry["error"] for entry in reply.json() if "error" in entry]
    assert {(error["code"], error["error_code"]) for error in errors} == {
        (503, "sandbox_capacity_unavailable")
    }
    assert len(server.sandbox_ids()) == 4
    assert [type(outcome) for outcome in source.fork(count=2)] == [ServiceBusyException] * 2
    refusal(server.api.post("/v2/sandboxes", json={"templateID": "base"}), 503)
