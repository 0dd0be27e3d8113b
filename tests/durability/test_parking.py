"""Which sandboxes are parked for lack of memory, and which wake again."""

import time

import httpx
import pytest
from e2b import Sandbox, Volume

from tests.durability.support import Client, memory_used
from tests.harness import wait_until


@pytest.fixture(scope="module")
def small_server(start_session_server):
    """Idle sandboxes are parked from 224 MiB on, and busy ones from 232."""
    return start_session_server("--max-memory-mib", 256, "--spares=0")


@pytest.fixture
def client(small_server):
    client = Client(small_server)
    client.streams = []  # The SDK closes one that nothing refers to.
    yield client
    client.clear()


@pytest.fixture
def with_volume(small_server, request):
    volume = Volume.create(request.node.name, **small_server.sdk)
    return {"volumeMounts": [{"name": volume.name, "path": "/data"}]}


def start_python(client, sandbox, script):
    """Returns once it has printed something. Its stream keeps the sandbox from being idle."""
    commands = Sandbox.connect(sandbox, **client.server.sdk).commands
    options = {"envs": {"CODE": script}, "background": True, "stdin": True, "timeout": 0}
    client.streams.append(iter(command := commands.run('python3 -uc "$CODE"', **options)))
    next(client.streams[-1])
    return command


def hog(client, mib):
    start_python(client, sandbox := client.create(), f"held = b'x' * ({mib} << 20); input('>')")
    return sandbox


def test_a_lock_on_a_shared_volume_is_not_given_up(client, with_volume):
    holder, secret = client.witness(110, **with_volume)
    rival = client.create(**with_volume)
    client.shell(holder, "exec 3>>/data/lock; flock 3; sleep 1000 &>/dev/null &")
    hog(client, 100)
    wait_until(lambda: "pause failed" in client.log(holder) or client.state(holder) == "paused")
    assert "another sandbox could take the lock" in client.log(holder)
    client.kill(*client.server.sandbox_ids() - {holder, rival})
    assert client.shell(rival, "flock -n /data/lock true || echo refused") == "refused"
    assert client.ask(holder) == secret


def test_one_whose_volume_has_changed_boots_afresh_on_request(client, with_volume):
    writer, other = client.witness(110, **with_volume)[0], client.create(**with_volume)
    client.shell(writer, "exec 3<>/data/file; sleep 1000 &>/dev/null &")
    big = hog(client, 100)
    wait_until(lambda: client.state(writer) == "paused", "it to be parked")
    client.kill(big)
    client.shell(other, "echo changed >> /data/file")
    api, path = client.server.api, f"/v2/sandboxes/{writer}/connect"
    assert api.post(path, json={"timeout": 300}).status_code == 409
    api.post(path, json={"timeout": 300, "memory": False}).raise_for_status()
    assert client.shell(writer, "cat /data/file") == "changed"


REWRITE = """
held = bytearray(b"x") * (120 << 20)
input(">")
held[::4096] = b"y" * (120 << 8)
input("rewritten")
print("done")
"""


def test_one_that_has_rewritten_what_it_resumed_with_needs_room_for_it_once(client):
    command = start_python(client, sandbox := client.create(), REWRITE)
    command.disconnect()
    client.pause(sandbox)
    commands = Sandbox.connect(sandbox, **client.server.sdk).commands
    command = commands.connect(command.pid, timeout=0)
    commands.send_stdin(command.pid, "\n")
    wait_until(lambda: "parking" in client.log(sandbox), "it to be parked")
    wait_until(lambda: "resumed" in client.log(sandbox).rpartition("parking")[2], "it to wake")
    commands.send_stdin(command.pid, "\n")
    assert command.wait().stdout.endswith("done\n")


def test_no_idle_sandbox_is_parked_for_one_that_would_not_fit_anyway(client):
    crowd = hog(client, 140), hog(client, 140)
    wait_until(lambda: "paused" in map(client.state, crowd), "one to be parked")
    idle = client.create()
    time.sleep(4)
    assert "parking" not in client.log(idle)


SLOW_SERVER = r"""
import os, socket, time
listener = socket.create_server(("", 8000))
if os.fork():
    os._exit(0)
os.closerange(0, 3)
client = listener.accept()[0]
client.recv(9999)
client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
client.sendall(b"o")
listener.accept()
client.sendall(b"k")
time.sleep(1000)
"""


def test_one_that_is_answering_on_a_port_is_not_idle(client):
    serving = client.witness(110)[0]
    client.run(serving, "python3", "-c", SLOW_SERVER)
    address = {"E2b-Sandbox-Id": serving, "E2b-Sandbox-Port": "8000"}
    with httpx.stream("GET", client.server.url, headers=address, timeout=120) as reply:
        idle = client.witness(40)[0]
        time.sleep(2)
        hog(client, 55)
        wait_until(lambda: "paused" in map(client.state, (serving, idle)), "one to be parked")
        client.shell(serving, ": </dev/tcp/127.0.0.1/8000")
        assert reply.read() == b"ok"


LATE_JOB = """
import os, time
held = b"x" * (80 << 20)
if os.fork():
    os._exit(0)
os.closerange(0, 3)
time.sleep(20)
more = b"x" * (30 << 20)
while True:
    pass
"""


@pytest.mark.heavy
def test_a_job_that_starts_after_a_long_rest_is_busy_and_so_wakes_by_itself(client):
    other = hog(client, 110)
    client.run(job := client.create(), "python3", "-c", LATE_JOB)
    server = client.server
    wait_until(lambda: memory_used(server) > 220 << 20 or client.state(job) == "paused")
    time.sleep(5)
    client.kill(other)
    wait_until(lambda: client.state(job) == "running", "the job to run")


@pytest.mark.parametrize("action", ["pause", "kill"])
def test_a_reply_from_a_port_is_cut_when_its_machine_ends(client, action):
    client.run(serving := client.create(), "python3", "-c", SLOW_SERVER)
    address = {"E2b-Sandbox-Id": serving, "E2b-Sandbox-Port": "8000"}
    with httpx.stream("GET", client.server.url, headers=address, timeout=30) as reply:
        getattr(client, action)(serving)
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            reply.read()
