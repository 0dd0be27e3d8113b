"""Guests call `web.test` on the mock internet, which notes what reaches it."""

import asyncio
import hashlib
import os
import shlex
import signal
import uuid

import pytest
from aiohttp import web
from e2b import ALL_TRAFFIC, Sandbox, Secret

from tests.e2b.support import forks_of, output

HOSTS = ["web.test", "neighbour.test", "mirror.corp.test", "wrong.other.test"]


@pytest.fixture
def seen(internet):
    requests, asked_for_more = [], asyncio.Event()

    async def api(request):
        requests.append(request.headers)
        key = request.headers.get("Authorization", "")
        match request.match_info["name"]:
            case "echo":
                response = web.Response(text=f"Bad key: {key}.", headers={"X-Got": key})
                response.enable_compression()
            case "digest":
                digest = hashlib.sha256()
                async for chunk in request.content.iter_any():
                    digest.update(chunk)
                response = web.Response(text=digest.hexdigest())
            case "stream":
                await (response := web.StreamResponse()).prepare(request)
                await response.write(b"data: one\n" + key[:12].encode())
                await asked_for_more.wait()
                await response.write(key[12:].encode())
            case "more":
                asked_for_more.set()
                response = web.Response()
            case "cut":
                await (response := web.StreamResponse()).prepare(request)
                await response.write(b"half\n")
                request.transport.abort()
            case "socket":
                await (response := web.WebSocketResponse()).prepare(request)
                await response.send_str(f"{await response.receive_str()} {key}")
                await response.close()
            case _:
                response = web.Response(text="ok")
        return response

    internet.api = api
    return requests


@pytest.fixture
def value():
    return f"sk-{uuid.uuid4().hex}"


@pytest.fixture
def create(online):
    def create(headers, **options):
        rules = {
            host: [{"transform": {"headers": headers}}] for host in HOSTS if "neigh" not in host
        }
        network = {"allow_out": HOSTS, "deny_out": [ALL_TRAFFIC], "rules": rules}
        return Sandbox.create(timeout=300, network=network, **options, **online.sdk)

    yield create
    for sandbox_id in online.sandbox_ids():
        online.api.delete(f"/sandboxes/{sandbox_id}")


@pytest.fixture
def guest(online, create, name, value):
    Secret.create(name, f"{value}\r\n", **online.sdk)
    return create({"Authorization": f"Bearer {Secret.fill(name)}", "X-Plain": "given"})


def curl(sandbox, arguments):
    return output(sandbox, f"curl -sS -m 20 {arguments} 2>&1; true")


def python(sandbox, program):
    return output(sandbox, f"python3 -c {shlex.quote(program)}")


def test_a_secret_reaches_its_host_and_never_the_guest(online, guest, seen, value):
    answer = curl(guest, "-i --compressed -H 'authorization: mine' https://web.test/api/echo")
    assert (seen[0].getall("Authorization"), seen[0]["X-Plain"]) == ([f"Bearer {value}"], "given")
    hidden = "Bearer " + "*" * len(value)
    assert f"X-Got: {hidden}" in answer and answer.endswith(f"Bad key: {hidden}.")

    assert curl(guest, "https://neighbour.test/api/ok") == "ok"
    assert "Authorization" not in seen[1]
    guest.pause()
    shown = online.api.get(f"/sandboxes/{guest.sandbox_id}").text
    shown += online.api.get(f"/sandboxes/{guest.sandbox_id}/logs").text
    assert "given" in shown and value not in shown + online.log
    stored = f"/proc/{online.pid}/root{online.data_dir}/pool/shared/checkpoints"
    files = [os.path.join(top, each) for top, _, names in os.walk(stored) for each in names]
    found = b"".join(open(file, "rb").read() for file in files if os.path.isfile(file))  # noqa: SIM115
    assert guest.sandbox_id.encode() in found and value.encode() not in found


def test_copies_inherit_rules_and_a_change_reaches_open_connections(online, guest, seen, name):
    (copy,) = forks_of(guest, 1)
    copy.pause()
    program = """import http.client, sys
connection = http.client.HTTPSConnection("web.test")
for _ in sys.stdin:
    connection.request("GET", "/api/ok")
    print(connection.getresponse().read().decode().strip(), flush=True)"""
    command = f"python3 -c {shlex.quote(program)}"
    client = copy.connect().commands.run(command, background=True, stdin=True)
    lines = (text for text, _, _ in client if text.strip())

    def request():
        copy.commands.send_stdin(client.pid, "\n")
        return next(lines).strip()

    assert request() == "ok"
    Secret.update(name, "rotated-value", **online.sdk)
    assert request() == "ok" and seen[-1]["Authorization"] == "Bearer rotated-value"
    Secret.destroy(name, **online.sdk)
    assert "stands for no secret" in request() and len(seen) == 2


def test_a_secret_goes_nowhere_else(guest, seen, value):
    for arguments, cause in (
        ("-H 'Host: neighbour.test' https://web.test/api/ok", "Host header"),
        ("--request-target https://neighbour.test/api/ok https://web.test", "proxy request"),
        ("-X TRACE https://web.test/api/ok", "TRACE"),
        ("-H 'Transfer-Encoding: chunked' -H 'Content-Length: 1' -d a https://web.test", "both"),
        ("http://web.test/api/ok", "HTTPS only"),
        ("https://wrong.other.test/api/ok", "certificate is not valid"),
    ):
        assert cause in curl(guest, arguments)
    assert seen == []
    assert curl(guest, "http://mirror.corp.test/api/ok") == "ok"
    assert seen[0]["Authorization"] == f"Bearer {value}"


def test_uploads_streams_and_websockets_pass(guest, seen, value):
    digest = output(guest, "head -c 5M /dev/urandom | tee f | sha256sum").split()[0]
    twice = "-T f https://web.test/api/digest -T - https://web.test/api/digest < f"
    assert curl(guest, twice) == digest * 2
    assert curl(guest, "https://web.test/bytes/5000000 | wc -c") == "5000000\n"
    assert "curl: (" in curl(guest, "https://web.test/api/cut")

    hidden = "Bearer " + "*" * len(value)
    program = """from urllib.request import urlopen
stream = urlopen("https://web.test/api/stream", timeout=20)
first = stream.readline()
urlopen("https://web.test/api/more")
print((first + stream.read()).decode())"""
    assert python(guest, program) == f"data: one\n{hidden}\n"
    program = r"""import socket, ssl
s = socket.create_connection(("web.test", 443), 20)
s = ssl.create_default_context().wrap_socket(s, server_hostname="web.test")
s.send(b"GET /api/socket HTTP/1.1\r\nHost: web.test\r\nConnection: Upgrade\r\n"
       b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
       b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n")
assert b" 101 " in s.recv(999)
s.send(b"\x81\x82\0\0\0\0hi")
frame = s.recv(999)
print(frame[2 : 2 + frame[1]].decode())"""
    assert python(guest, program) == f"hi {hidden}\n"


def test_a_randomized_placeholder_works_only_when_it_is_presented(
    online, create, seen, name, value
):
    placeholder = Secret.fill(Secret.create(name, value, randomized_placeholder=True, **online.sdk))
    guest = create({"Authorization": f"Bearer {placeholder}"}, envs={"KEY": placeholder})
    for header in '"Authorization: Bearer $KEY"', "'Authorization: Bearer other'", "X:":
        assert curl(guest, f"-H {header} https://web.test/api/ok") == "ok"
    assert [each.get("Authorization") for each in seen] == [f"Bearer {value}", None, None]
    assert placeholder not in online.api.get(f"/sandboxes/{guest.sandbox_id}").text


def test_rules_can_come_later_and_outlive_the_server(
    online, internet, seen, name, value, monkeypatch
):
    guest = Sandbox.create(**online.sdk)
    Secret.create(name, value, **online.sdk)
    rules = {"*.web.test": [{"transform": {"headers": {"X-Key": Secret.fill(name)}}}]}
    guest.update_network({"rules": rules})
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.bundle))
    online.stop(signal.SIGKILL)
    online.start()
    assert curl(guest, "https://eu.web.test/api/ok") == "ok"
    assert seen[0]["X-Key"] == value
    events = online.api.get(f"/events/sandboxes/{guest.sandbox_id}").json()
    assert "network_egress" in events[0]["eventData"]
    guest.kill()


def test_rollback_and_promote_keep_the_sandboxs_own_rules(online, guest, seen, value):
    def injected(sandbox):
        assert curl(sandbox, "https://web.test/api/ok") == "ok"
        return seen[-1].get("Authorization") == f"Bearer {value}"

    def roll_back(sandbox, snapshot):
        path = f"/sandboxes/{sandbox.sandbox_id}/rollback"
        online.api.post(path, json={"snapshotID": snapshot.snapshot_id}).raise_for_status()

    plain = Sandbox.create(**online.sdk)
    with_rules, without = guest.create_snapshot(), plain.create_snapshot()
    roll_back(guest, without)
    roll_back(plain, with_rules)
    assert (injected(guest), injected(plain)) == (True, False)

    (copy,) = forks_of(guest, 1)
    online.api.put(f"/sandboxes/{copy.sandbox_id}/network", json={}).raise_for_status()
    online.api.post(f"/sandboxes/{copy.sandbox_id}/promote").raise_for_status()
    assert injected(guest)
