"""Egress from real sandboxes, through both dialects."""

import json
import re
import shlex
import signal
import socket

import pytest
from aiohttp import web
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox, Secret, Template

from keiki.core.policy import Policy
from keiki.engine.interface import Resources
from keiki.network import EgressProxy, Network
from keiki.network.guest import GATEWAY_IP, GUEST_IP
from tests.harness import wait_until
from tests.network.internet import DNS, ECHO_PORT, HOST, OTHER, SILENT_PORT, SOCKS_PORT, WEB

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


def test_an_egress_proxy_is_inherited_and_its_password_never_shown(create, online, internet):
    proxy = {"address": f"other.test:{SOCKS_PORT}", "username": "user"}
    source = create(network={"egress_proxy": {**proxy, "password": "password"}})
    (copy,) = source.fork(count=1, timeout=300)
    details = online.api.get(f"/sandboxes/{copy.sandbox_id}").json()
    assert details["network"]["egressProxy"] == proxy
    internet.tunnelled.clear()
    assert curl(copy, "https://web.test").startswith("web.test")
    copy.update_network({})
    assert curl(copy, "https://web.test") == f"web.test at {WEB} for {HOST}"
    assert internet.tunnelled == [(WEB, 443)]


def test_an_egress_proxys_password_is_in_no_record_reply_event_or_log(start_server, internet):
    server, password = start_server("--log-level", "debug"), "correct-horse-battery"
    proxy = {"address": f"other.test:{SOCKS_PORT}", "username": "user", "password": password}
    created = Sandbox.create(network={"egress_proxy": proxy}, **server.sdk)
    updated = Sandbox.create(**server.sdk)
    updated.update_network({"egress_proxy": proxy})
    assert isinstance(curl(updated, WEB), int)
    wait_until(lambda: "refused the username or password" in log_of(server, updated))
    created.create_snapshot()
    created.fork(count=1)
    created.pause()

    own = f"/sandboxes/{updated.sandbox_id}"
    paths = own, f"/v2{own}/logs", "/v2/sandboxes", "/snapshots", "/events/sandboxes"
    replies = [server.api.get(path).raise_for_status() for path in paths]
    for bad in {"address": None}, {"username": ""}, {"password": [password]}:
        replies.append(server.api.put(f"{own}/network", json={"egressProxy": proxy | bad}))
        assert replies[-1].status_code == 400
    stored = b"".join(file.read_bytes() for file in server.data_dir.glob("keiki.db*"))
    assert proxy["address"].encode() in stored and password.encode() not in stored
    assert not any(password in text for text in (server.log, *(each.text for each in replies)))


def test_an_egress_proxys_password_outlives_the_server_and_needs_its_key(start_server, internet):
    server = start_server()
    proxy = {"address": f"other.test:{SOCKS_PORT}", "username": "user", "password": "password"}
    sandbox = Sandbox.create(network={"egress_proxy": proxy}, **server.sdk)
    sandbox.pause()
    key = server.data_dir / "secrets.key"
    aside = key.rename(key.with_suffix(".aside"))
    server.restart()
    sandbox.connect()
    assert isinstance(curl(sandbox, "http://web.test"), int)
    wait_until(lambda: "its password cannot be read" in log_of(server, sandbox))
    aside.rename(key)

    echo = f"exec 3<>/dev/tcp/{WEB}/{ECHO_PORT}; while read s; do echo $s >&3; head -1 <&3; done"
    talk = sandbox.commands.run(f"{echo} > heard", background=True, stdin=True)
    for word in "before", "after":  # Setting the same proxy again cuts no connection.
        sandbox.commands.send_stdin(talk.pid, f"{word}\n")
        wait_until(lambda word=word: word in sandbox.commands.run("cat heard; true").stdout)
        sandbox.update_network({"egress_proxy": proxy})
    assert internet.tunnelled[-1] == (WEB, ECHO_PORT)


def test_an_egress_proxy_carries_a_secret_inside_tls_only(create, online, internet, monkeypatch):
    async def api(request):
        return web.Response(text=str(request.headers["Key"] == "the secret value"))

    monkeypatch.setattr(internet, "api", api)
    Secret.create("tunnelled", "the secret value", **online.sdk)
    rules = {"web.test": [{"transform": {"headers": {"Key": Secret.fill("tunnelled")}}}]}
    proxy = {
        "address": f"mirror.corp.test:{SOCKS_PORT}",
        "username": "user",
        "password": "password",
    }
    sandbox = create(network={"rules": rules, "egress_proxy": proxy})
    assert curl(sandbox, "https://web.test/api/key") == "True"
    assert internet.tunnelled[-1] == (WEB, 443)
    assert "HTTPS only" in curl(sandbox, "http://web.test/api/key")


def test_a_key_without_full_egress_cannot_name_an_egress_proxy():
    network = Network(proxy=EgressProxy("other.test:1080"))
    assert "net_full_egress" in Policy().violations("base", Resources(1, 128, 1), network)[0]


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
        ({"egressProxy": {"address": "socks5://other.test:1080"}}, "host:port"),
        ({"egressProxy": {"address": "missing.test:1080"}}, "has no address"),
        ({"egressProxy": {"address": f"{HOST}:1080"}}, "--allow-private"),
        ({"egressProxy": {"address": "other.test:1080", "username": "é" * 128}}, "255"),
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


HALF_CLOSED = f"""
import socket
both = [socket.socket(), socket.socket(socket.AF_INET6)]
for sock, host in zip(both, ["{WEB}", "::ffff:{WEB}"]):
    sock.connect((host, {SILENT_PORT}))
    sock.shutdown(socket.SHUT_WR)
for sock in both:
    try:
        sock.recv(1)
    except ConnectionError:
        open(f"/tmp/reset-{{sock.family.name}}", "w")
"""


def test_a_copy_that_waits_on_a_half_closed_connection_is_told_too(create):
    source = create()
    source.files.write("/tmp/half.py", HALF_CLOSED)
    source.commands.run("python /tmp/half.py", background=True)
    wait_until(lambda: source.commands.run("ss -tn").stdout.count("FIN-WAIT-2") == 2)
    (copy,) = source.fork(count=1, timeout=300)
    wait_until(lambda: copy.files.exists("/tmp/reset-AF_INET6"), timeout=20)
    assert copy.files.exists("/tmp/reset-AF_INET")
    assert source.commands.run("ss -tn").stdout.count("FIN-WAIT-2") == 2


# It sends from its first instruction on, and notes whether it ever had no link.
EAGER = f"""
import os, socket
sock, failures = socket.socket(type=socket.SOCK_DGRAM), set()
open("/tmp/started", "w")
while not os.path.exists("/tmp/stop"):
    try:
        sock.sendto(b"early", ("{WEB}", {SILENT_PORT}))
    except OSError as error:
        failures.add(error.strerror)
print(sorted(failures), file=open("/tmp/failures", "w"), flush=True)
"""


def test_a_parked_spare_has_its_link_and_policy_before_it_runs(create, online, internet):
    start = f"nice python -c {shlex.quote(EAGER)}"
    ready = "test -e /tmp/started"
    Template.build(
        Template().from_template("base").set_start_cmd(start, ready), "eager", **online.sdk
    )

    def spares_taken():
        return re.search(r"spares_taken_total [\d.]+", online.crucible.get("/metrics").text)[0]

    def took_a_spare():
        before, sandbox = spares_taken(), create(template="eager", allow_internet_access=False)
        stop = "touch /tmp/stop; until [ -s /tmp/failures ]; do sleep .01; done; cat /tmp/failures"
        assert sandbox.commands.run(stop).stdout == "[]\n"
        sandbox.kill()
        return spares_taken() != before

    with internet.namespace.socket(socket.SOCK_DGRAM) as far:
        far.bind((WEB, SILENT_PORT))
        wait_until(took_a_spare)
        with pytest.raises(BlockingIOError):
            far.recv(100, socket.MSG_DONTWAIT)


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
