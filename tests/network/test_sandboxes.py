"""Egress from real sandboxes, through both dialects."""

import json
import signal
import socket

import pytest
from e2b import ALL_TRAFFIC, CommandExitException

from keiki.network.guest import GATEWAY_IP, GUEST_IP
from tests.harness import wait_until
from tests.network.internet import DNS, ECHO_PORT, HOST, OTHER, WEB

REFUSED, UNKNOWN_NAME = 7, 6  # curl's exit codes


def curl(sandbox, url):
    try:
        return sandbox.commands.run(f"curl -sS -m 20 {url}").stdout
    except CommandExitException as error:
        return error.exit_code


def log_of(server, sandbox):
    return server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text


def test_pip_installs_from_a_private_mirror_with_its_own_ca(create, online):
    sandbox = create()
    assert curl(sandbox, "https://web.test") == f"web.test at {WEB} for {HOST}"
    install = "pip install -q --index-url https://mirror.corp.test/simple greeting"
    said = sandbox.commands.run(f"{install} && python -c 'import greeting'").stdout
    assert said == "hello from the mirror\n"
    assert curl(sandbox, "https://intranet.corp.test") == UNKNOWN_NAME
    assert "--allow-private intranet.corp.test" in log_of(online, sandbox)


def test_e2b_rules_are_echoed_inherited_and_replaced(create):
    rules = {"allow_out": [OTHER, "*.web.test"], "deny_out": [ALL_TRAFFIC]}
    source = create(network=rules)
    (copy,) = source.fork(count=1, timeout=300)
    assert rules.items() <= copy.get_info().network.items()
    assert curl(copy, "http://a.b.web.test").startswith("a.b.web.test")
    assert curl(copy, OTHER).startswith(OTHER)
    assert (curl(copy, "https://web.test"), curl(copy, DNS)) == (UNKNOWN_NAME, REFUSED)

    copy.update_network({"deny_out": [OTHER]})
    copy.pause()
    copy.connect()
    assert curl(copy, "https://web.test").startswith("web.test") and curl(copy, OTHER) == REFUSED
    assert curl(source, OTHER).startswith(OTHER)
    copy.update_network({"allow_internet_access": False})
    assert curl(copy, WEB) == REFUSED


def test_crucible_is_closed_unless_asked_and_its_forks_inherit(create, online):
    api, probe = online.crucible, ["curl", "-sS", "https://a.web.test", "https://a.b.web.test"]
    closed = api.post("/sandboxes", json={}).json()
    assert "network" not in closed
    assert api.exec(closed["id"], "curl", WEB).exit_code == REFUSED

    network = {"enabled": True, "allowlist": ["*.Web.Test."]}
    source = api.post("/sandboxes", json={"network": network}).json()
    snapshot = api.post(f"/sandboxes/{source['id']}/snapshot").json()
    (copy,) = api.post(f"/snapshots/{snapshot['id']}/fork").json()["sandboxes"]
    shown = {"allowlist": ["*.web.test"], "guest_ip": GUEST_IP, "gateway": GATEWAY_IP}
    assert source["network"] == copy["network"] == {"enabled": True, **shown}
    result = api.exec(copy["id"], *probe)
    assert result.exit_code == UNKNOWN_NAME and result.stdout.startswith(b"a.web.test")


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"allowOut": ["a.test"]}, "denyOut must hold"),
        ({"denyOut": ["a.test"]}, "not an address"),
        ({"allowOut": ["1.2.3.4/33"]}, "not an address"),
        ({"allowOut": ["https://a.test"]}, "https://a.test"),
        ({"allowOut": ["1.2.3.4"] * 1025}, "1024"),
        ({"dnsServers": ["dns.test"]}, "IPv4"),
        ({"maskRequestHost": "a\r\nb: c"}, "host mask"),
        ({"httpsPorts": [49983]}, "envd"),
    ],
)
def test_bad_rules_are_named(online, network, words):
    reply = online.api.post("/sandboxes", json={"templateID": "base", "network": network})
    assert reply.status_code == 400 and words in reply.json()["message"]


TWO_CONNECTIONS = f"""
import json, os, socket, threading, time
def echo(sock):
    while data := sock.recv(100):
        sock.sendall(data)
listener = socket.create_server(("127.0.0.1", 0))
inner = socket.create_connection(listener.getsockname())
threading.Thread(target=echo, args=[listener.accept()[0]]).start()
outer = socket.create_connection(("{WEB}", {ECHO_PORT}))
outer.sendall(b"before the fork;")
outer.recv(100)
heard = []
def listen():
    try:
        heard.append(outer.recv(100).decode())
    except OSError as error:
        heard.append(type(error).__name__)
reader = threading.Thread(target=listen)
reader.start()
os.mkfifo("/tmp/go")
if open("/tmp/go").read() == "send":
    outer.sendall(b"after it")
reader.join()
inner.sendall(b"inner")
print(json.dumps([inner.recv(100).decode(), *heard]), file=open("/tmp/result", "w"), flush=True)
os._exit(0)
"""


def test_a_fork_keeps_loopback_connections_and_resets_the_copies_outside_ones(create, internet):
    source = create()
    source.files.write("/tmp/two.py", TWO_CONNECTIONS)
    source.commands.run("python /tmp/two.py", background=True)
    wait_until(lambda: source.files.exists("/tmp/go"))
    copies = source.fork(count=5, timeout=300)

    def outcome(sandbox, order):
        script = f"printf {order} > /tmp/go; until [ -s /tmp/result ]; do sleep .01; done"
        return json.loads(sandbox.commands.run(f"{script}; cat /tmp/result", timeout=30).stdout)

    # The copies send nothing, so the reset has come unasked.
    assert [outcome(copy, "wait") for copy in copies] == [["inner", "ConnectionResetError"]] * 5
    assert outcome(source, "send") == ["inner", "after it"]
    assert [seen for seen in internet.echoed if b"fork" in seen] == [b"before the fork;after it"]
    assert curl(copies[0], WEB).startswith(WEB)


def test_copies_of_a_closed_sandbox_keep_its_policy_and_limit_and_have_their_own_tokens(
    create, online
):
    request = {
        "templateID": "base",
        "timeout": 300,
        "memoryMB": 128,
        "allow_internet_access": False,
        "network": {"allowPublicTraffic": False},
    }
    source = online.api.post("/sandboxes", json=request).json()
    fork = online.api.post(
        f"/sandboxes/{source['sandboxID']}/fork", json={"count": 2, "timeout": 300}
    )
    family = [source, *(entry["sandbox"] for entry in fork.json())]
    resumed = f"/sandboxes/{family[1]['sandboxID']}"
    online.api.post(f"{resumed}/pause").raise_for_status()
    online.api.post(f"{resumed}/connect", json={"timeout": 300}).raise_for_status()

    for sandbox in family:
        for holder in family:
            headers = {
                "E2b-Sandbox-Id": sandbox["sandboxID"],
                "X-Access-Token": holder["envdAccessToken"],
                "E2B-Traffic-Access-Token": holder["trafficAccessToken"],
            }
            envd = online.api.get("/files?path=/etc/hostname", headers=headers)
            port = online.api.get("/", headers={**headers, "E2b-Sandbox-Port": "8000"})
            expected = (200, 502) if holder is sandbox else (401, 403)
            assert (envd.status_code, port.status_code) == expected
        name = f"sbx_{sandbox['sandboxID']}"
        assert online.crucible.exec(name, "curl", WEB).exit_code == REFUSED
        assert online.crucible.exec(name, "curl", "web.test").exit_code == UNKNOWN_NAME
        assert online.crucible.exec(name, "python", "-c", "b'x' * 200_000_000").exit_code != 0


def test_a_sandbox_that_outlives_its_server_gets_its_policy_and_ports_back(
    create, online, internet, monkeypatch
):
    sandbox = create()
    sandbox.update_network({"allow_out": ["web.test"], "deny_out": [ALL_TRAFFIC]})
    sandbox.commands.run("python -m http.server -d /etc 8000", background=True).disconnect()
    links = set(socket.if_nameindex())
    online.stop(signal.SIGKILL)
    wait_until(lambda: set(socket.if_nameindex()) < links, "the server's link to go with it")
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.bundle))
    online.start()
    assert curl(sandbox, "https://web.test").startswith("web.test")
    assert curl(sandbox, OTHER) == REFUSED
    host = {"Host": f"8000-{sandbox.sandbox_id}.localhost"}
    wait_until(lambda: GATEWAY_IP in online.api.get("/resolv.conf", headers=host).text)
