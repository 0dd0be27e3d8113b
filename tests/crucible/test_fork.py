"""POST /snapshots/{id}/fork."""

import os
import socket
import subprocess
import time
from datetime import datetime

import httpx
import pytest

from tests.crucible.support import (
    UNKNOWN_SNAPSHOT,
    assert_refused,
    free_port,
    listed,
    raw_post,
    shell,
)
from tests.harness import wait_until

PORT = {"host_port": 18080, "guest_port": 80}

COUNTER = """
import os, socket, threading
from http.server import BaseHTTPRequestHandler, HTTPServer

hits = 0

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global hits
        hits += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.getpid()} {hits}".encode())

def echo():
    while True:
        data, sender = udp.recvfrom(100)
        udp.sendto(data.upper(), sender)

udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 53))
threading.Thread(target=echo).start()
HTTPServer(("127.0.0.1", 80), Handler).serve_forever()
"""


def hit(crucible, sandbox_id):
    return crucible.exec(sandbox_id, "curl", "-s", "http://127.0.0.1/").stdout.decode()


@pytest.fixture(scope="module")
def counter(server):
    """A snapshot of a server that has counted one request, and that server's PID."""
    crucible = server.crucible
    service = {"cmd": ["python3", "-c", COUNTER]}
    source = crucible.create(service=service, profile="base", vcpus=2, memory_mib=300)["id"]
    pid, _ = wait_until(lambda: hit(crucible, source)).split()
    snapshot_id = crucible.snapshot(source)["id"]
    crucible.delete(f"/sandboxes/{source}")
    yield snapshot_id, pid
    crucible.delete(f"/snapshots/{snapshot_id}")


def test_forks_continue_from_the_snapshot_and_diverge(crucible, counter):
    snapshot_id, pid = counter
    forks = crucible.fork(snapshot_id, count=3)
    ids = [fork["id"] for fork in forks]
    for fork in forks:
        assert fork == crucible.get(f"/sandboxes/{fork['id']}").json()
        assert (fork["vcpus"], fork["memory_mib"]) == (2, 300)
        assert fork["source_snapshot_id"] == snapshot_id
        assert datetime.fromisoformat(fork["created_at"]).tzinfo
        assert not {"profile", "published"} & set(fork)
        assert hit(crucible, fork["id"]) == f"{pid} 2"
        shell(crucible, fork["id"], f"echo {fork['id']} > /etc/mine")
    assert [shell(crucible, each, "cat /etc/mine").strip() for each in ids] == ids
    assert hit(crucible, ids[0]) == f"{pid} 3"

    (grandchild,) = crucible.fork(crucible.snapshot(ids[0])["id"])
    assert hit(crucible, grandchild["id"]) == f"{pid} 4"


def test_each_fork_has_its_own_identity(crucible, box, snapshot):
    ids = [fork["id"] for fork in crucible.fork(snapshot, count=2)]
    script = "hostname; cat /etc/hostname; echo; cat /run/crucible/fork-id"
    for each in ids:
        hostname, saved_hostname, fork_id = shell(crucible, each, script).split()
        assert hostname == saved_hostname
        assert hostname.endswith(each.removeprefix("sbx_"))
        assert fork_id == each
    assert len({shell(crucible, each, "cat /etc/machine-id") for each in [box, *ids]}) == 3


@pytest.mark.parametrize(
    ("query", "body", "count"),
    [
        ("", b"", 1),
        ("?count=", b"{}", 1),
        ("?count=2", b"", 2),
        ("?count=3", b'{"count": 2}', 2),
        ("?count=2", b'{"count": 0}', 2),
        ("?count=101", b'{"count": 1, "publish": []}', 1),
        ("", b'{"count": null, "publish": null}', 1),
    ],
)
def test_count(crucible, snapshot, query, body, count):
    reply = crucible.post(f"/snapshots/{snapshot}/fork{query}", content=body)
    assert reply.status_code == 201
    assert len(reply.json()["sandboxes"]) == count


def test_a_fork_of_100(crucible, snapshot):
    ids = {fork["id"] for fork in crucible.fork(snapshot, count=100)}
    assert len(ids) == 100
    assert all(crucible.exec(each, "true").exit_code == 0 for each in ids)


@pytest.mark.parametrize(
    ("snapshot_id", "query", "body", "cause"),
    [
        ("sbx_ab12cd34", "?count=x", {"count": -1}, "invalid id"),
        ("snap_", "", {}, "invalid id"),
        ("snap_xyz", "", {}, "invalid id"),
        (UNKNOWN_SNAPSHOT, "?count=x", {"count": -1}, "invalid query: count"),
        (UNKNOWN_SNAPSHOT, "?count=0", {"count": 1}, "invalid query: count"),
        (UNKNOWN_SNAPSHOT, "?count=1.5", {}, "invalid query: count"),
        (UNKNOWN_SNAPSHOT, "", {"count": -1, "publish": [PORT]}, "invalid request body: count"),
        (UNKNOWN_SNAPSHOT, "", {"count": "2"}, "invalid request body: count"),
        (UNKNOWN_SNAPSHOT, "", {"count": 101, "publish": [PORT]}, "publish"),
        (UNKNOWN_SNAPSHOT, "?count=2", {"publish": [PORT]}, "publish"),
        (UNKNOWN_SNAPSHOT, "", {"publish": [PORT, PORT]}, "twice"),
        (UNKNOWN_SNAPSHOT, "", {"publish": [{"guest_port": 80}]}, "host_port"),
        (UNKNOWN_SNAPSHOT, "", {"publish": [PORT | {"guest_port": 65536}]}, "guest_port"),
        (UNKNOWN_SNAPSHOT, "", {"publish": [PORT | {"protocol": "sctp"}]}, "protocol"),
        (UNKNOWN_SNAPSHOT, "", {"publish": [PORT | {"host_ip": "nowhere"}]}, "host_ip"),
        (UNKNOWN_SNAPSHOT, "", {"count": 101}, "100"),
        (UNKNOWN_SNAPSHOT, "?count=101", {}, "100"),
    ],
)
def test_a_request_is_checked_in_order(crucible, snapshot_id, query, body, cause):
    assert_refused(crucible.post(f"/snapshots/{snapshot_id}/fork{query}", json=body), 400, cause)


def test_unknown_snapshot(crucible):
    reply = crucible.post(f"/snapshots/{UNKNOWN_SNAPSHOT}/fork")
    assert_refused(reply, 404, code="snapshot_not_found")


def test_publish_maps_tcp_and_udp_until_the_fork_is_deleted(crucible, counter):
    snapshot_id, pid = counter
    port = free_port()
    tcp = {"host_port": port, "guest_port": 80}
    udp = {"host_ip": "127.0.0.1", "host_port": port, "guest_port": 53, "protocol": "udp"}
    for _ in range(2):
        (fork,) = crucible.fork(snapshot_id, publish=[tcp, udp])
        assert fork["published"] == [tcp | {"protocol": "tcp"}, udp]
        assert httpx.get(f"http://127.0.0.1:{port}", verify=False).text == f"{pid} 2"
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(60)
            client.sendto(b"ping", ("127.0.0.1", port))
            assert client.recv(100) == b"PING"
        with pytest.raises(ConnectionRefusedError):  # It binds only where the server listens.
            socket.create_connection(("127.0.0.2", port))
        assert crucible.delete(f"/sandboxes/{fork['id']}").status_code == 204


def test_publish_at_create_is_not_inherited(crucible):
    port = free_port()
    mapping = {"host_port": port, "guest_port": 80, "protocol": "tcp"}
    source = crucible.create(service={"cmd": ["python3", "-c", COUNTER]}, publish=[mapping])
    assert source["published"] == [mapping]
    pid, _ = wait_until(lambda: hit(crucible, source["id"])).split()
    (fork,) = crucible.fork(crucible.snapshot(source["id"])["id"])
    assert "published" not in fork
    assert httpx.get(f"http://127.0.0.1:{port}", verify=False).text == f"{pid} 2"
    assert hit(crucible, fork["id"]) == f"{pid} 2"


def test_a_busy_port_undoes_the_fork_and_its_other_ports(crucible, snapshot):
    before = listed(crucible)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        free, busy = free_port(), taken.getsockname()[1]
        publish = [{"host_port": port, "guest_port": 80} for port in (free, busy)]
        reply = crucible.post(f"/snapshots/{snapshot}/fork", json={"publish": publish})
    assert_refused(reply, 409, str(busy))
    assert listed(crucible) == before
    socket.create_server(("127.0.0.1", free)).close()


def test_forks_outlive_their_snapshot(crucible, box):
    snapshot_id = crucible.snapshot(box)["id"]
    (fork,) = crucible.fork(snapshot_id)
    assert crucible.delete(f"/snapshots/{snapshot_id}").status_code == 204
    assert crucible.get(f"/sandboxes/{fork['id']}").json()["source_snapshot_id"] == snapshot_id
    assert shell(crucible, fork["id"], "echo alive") == "alive\n"
    assert_refused(crucible.post(f"/snapshots/{snapshot_id}/fork"), 404)


def test_forks_do_not_inherit_a_lifetime(server, crucible):
    def seconds_left(sandbox_id):
        detail = server.api.get(f"/sandboxes/{sandbox_id.removeprefix('sbx_')}").json()
        return datetime.fromisoformat(detail["endAt"]).timestamp() - time.time()

    source = crucible.create(timeout_s=3600)["id"]
    (fork,) = crucible.fork(crucible.snapshot(source)["id"])
    assert 0 < seconds_left(source) <= 3600
    assert seconds_left(fork["id"]) > 300 * 86400


def test_a_fork_that_does_not_fit_or_is_abandoned_leaves_nothing(start_server):
    room = 40
    crucible = start_server("--max-sandboxes", room).crucible
    marker = ["sleep", str(10**9 + os.getpid())]
    source = crucible.create(service={"cmd": marker})["id"]
    path = f"/snapshots/{crucible.snapshot(source)['id']}/fork"

    def copies():
        """Counted on the host, so that one which the server has forgotten shows too."""
        found = subprocess.run(["pgrep", "-cxf", " ".join(marker)], capture_output=True)
        return int(found.stdout) - 1

    assert_refused(crucible.post(path, json={"count": room}), 503)
    assert (listed(crucible), copies()) == ({source}, 0)

    with raw_post(crucible, path, {"count": room - 1}):
        wait_until(copies, "the first copy")
    wait_until(lambda: (listed(crucible), copies()) == ({source}, 0), "the copies to be killed")
    wait_until(lambda: crucible.post(path, json={"count": room - 1}).status_code == 201, "room")
    assert copies() == room - 1
