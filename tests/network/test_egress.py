"""The router and its proxies, with bare namespaces as guests."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import ExitStack, closing

import dns.message
import dns.query
import dns.rcode
import pytest

from keiki.network import (
    EgressProxy,
    HeaderRule,
    Network,
    Perimeter,
    chains,
    egress,
    policy,
    ruleset,
)
from keiki.network.egress import Egress
from keiki.network.guest import GATEWAY_IP, GUEST_IP
from tests.harness import wait_until
from tests.network.internet import DNS, ECHO_PORT, HOST, OTHER, SOCKS_PORT, WEB, Namespace, sh

OPEN = Network(full_egress=True)
BY_NAME = Network(allow_hosts=("web.test", "*.web.test"))
TUNNEL = EgressProxy(f"other.test:{SOCKS_PORT}", "user", "password")


class Daemon:
    """An Egress on a loop of its own, so that tests can use blocking sockets."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._opening = Egress.open(Perimeter())
        self.egress = self.run(self._opening.__aenter__())

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def call(self, function):
        self._loop.call_soon_threadsafe(function)

    def stop(self):
        self.run(self._opening.__aexit__(None, None, None))
        self.call(self._loop.stop)
        self._thread.join()


class Guest(Namespace):
    def __init__(self, daemon, network, stack):
        super().__init__()
        self.log, self._daemon, self._stack = [], daemon, stack
        self.link = daemon.egress.link("guest", network, self.log.append)
        daemon.run(self.link.wire(self.fd))
        stack.callback(self.close)
        stack.callback(daemon.call, self.link.close)

    def update(self, network):
        self._daemon.run(self.link.update(network))

    def connect(self, address, port=ECHO_PORT, kind=socket.SOCK_STREAM, source_port=0):
        sock = self._stack.enter_context(self.socket(kind))
        sock.settimeout(20)
        sock.bind(("", source_port))
        sock.connect((address, port))
        return sock

    def refused(self, address, port=ECHO_PORT):
        try:
            self.connect(address, port)
        except ConnectionRefusedError:
            return True
        return False

    def ask(self, name, kind="A", how=dns.query.udp):
        with self.entered():
            return how(dns.message.make_query(name, kind), GATEWAY_IP, timeout=20)

    def look_up(self, name):
        return [str(record) for records in self.ask(name).answer for record in records]

    def logged(self, text):
        return wait_until(lambda: [line for line in self.log if text in line], text, timeout=20)


def get(sock, host, path="/"):
    sock.sendall(f"GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
    return sock.makefile("rb").read().partition(b"\r\n\r\n")[2].decode()


def echoes(sock, data=b"ping"):
    sock.sendall(data)
    return sock.recv(65536) == data


@pytest.fixture(scope="module")
def daemon(internet):
    daemon = Daemon()
    yield daemon
    daemon.stop()


@pytest.fixture
def guest(daemon):
    with ExitStack() as stack:
        yield lambda network, daemon=daemon: Guest(daemon, network, stack)


@pytest.fixture
def secure(internet):
    context = ssl.create_default_context(cafile=internet.bundle)
    return lambda sock, name: context.wrap_socket(sock, server_hostname=name)


def test_guests_with_one_address_and_port_each_get_their_own_replies(guest):
    socks = [guest(OPEN).connect(WEB, source_port=40000) for _ in range(3)]
    assert {sock.getsockname() for sock in socks} == {(GUEST_IP, 40000)}
    assert all(echoes(sock, b"from %d" % number) for number, sock in enumerate(socks))
    assert get(guest(OPEN).connect(WEB, 80), "a") == f"a at {WEB} for {HOST}"


def test_fragmented_datagrams_and_icmp_errors_reach_the_right_socket(guest):
    one = guest(OPEN)
    assert echoes(one.connect(WEB, kind=socket.SOCK_DGRAM), bytes(range(256)) * 40)
    with pytest.raises(ConnectionRefusedError):
        echoes(one.connect(WEB, 9, socket.SOCK_DGRAM))


def test_a_closed_guest_is_refused_at_once_and_leaks_no_name(guest, internet):
    closed = guest(Network())
    assert closed.refused(WEB) and closed.refused(DNS, 53) and closed.refused(GATEWAY_IP, 3128)
    with pytest.raises(ConnectionRefusedError):
        echoes(closed.connect(DNS, 53, socket.SOCK_DGRAM))
    for kind, how in ("A", dns.query.udp), ("TXT", dns.query.tcp):
        assert closed.ask("secret.web.test", kind, how).rcode() == dns.rcode.NXDOMAIN
    assert "secret.web.test" not in internet.queries
    assert "network policy" in closed.logged(f"{WEB}:7 over TCP")[0]
    assert len(closed.logged("secret.web.test")) == 1


def test_allowing_beats_denying(guest):
    one = guest(Network(full_egress=True, deny_cidrs=("11.22.33.80/31",), allow_cidrs=(WEB,)))
    assert echoes(one.connect(WEB)) and echoes(one.connect(DNS)) and one.refused(OTHER)
    assert one.look_up("other.test") == [OTHER]


def test_the_largest_policy_is_enforced(guest):
    denied = (*(f"11.{n // 256}.{n % 256}.1" for n in range(policy.MAX_RULES - 1)), OTHER)
    one = guest(Network(full_egress=True, deny_cidrs=denied))
    assert echoes(one.connect(WEB)) and one.refused(OTHER)


def test_a_list_of_addresses_opens_no_names(guest):
    one = guest(Network(full_egress=True, deny_cidrs=("0.0.0.0/0",), allow_cidrs=(WEB,)))
    assert echoes(one.connect(WEB)) and one.look_up("web.test") == []


def test_the_host_is_closed_on_addresses_that_it_has_or_gains(guest):
    one, gained = guest(Network(allow_cidrs=("0.0.0.0/0",))), "11.22.33.2"
    with socket.create_server(("", 0)) as listener:
        port = listener.getsockname()[1]
        assert one.refused(HOST, port)
        assert f"--allow-private {HOST}" in one.logged(f"{HOST}:{port}")[0]
        sh(f"ip address add {gained}/24 dev wan")
        try:
            wait_until(lambda: one.refused(gained, port), "the new address to be closed")
        finally:
            sh(f"ip address del {gained}/24 dev wan")


def test_a_name_that_resolves_to_a_private_address_gets_none(guest):
    for one in guest(OPEN), guest(Network(allow_hosts=("intranet.corp.test",))):
        assert one.look_up("intranet.corp.test") == []
        assert "--allow-private intranet.corp.test" in one.log[0]


def test_names_open_their_addresses_once_looked_up(guest):
    one = guest(Network(allow_hosts=("*.web.test",)))
    assert one.refused(WEB) and one.refused(WEB, 443)
    assert (
        one.look_up("web.test") == one.look_up("a.b.web.test") == one.look_up("x\\.web.test") == []
    )
    assert one.look_up("A.Web.Test") == [WEB]
    assert echoes(one.connect(WEB)) and echoes(one.connect(WEB, kind=socket.SOCK_DGRAM))
    assert one.refused(OTHER) and one.refused(OTHER, 443)
    assert echoes(guest(one.link.network).connect(WEB)), "a copy keeps its source's answers"
    assert guest(Network(allow_hosts=("other.test",))).refused(WEB)


def test_other_record_types_pass_and_ipv6_does_not(guest):
    one = guest(OPEN)
    assert len(one.ask("web.test", "TXT").answer[0]) == 2
    assert one.ask("web.test", "AAAA").answer == []
    assert one.ask("missing.test").rcode() == dns.rcode.NXDOMAIN
    assert "inet6" not in one.sh("ip address show eth0")


def test_malformed_queries_do_not_stop_the_dns_proxy(guest):
    one = guest(OPEN)
    sock, query = one.connect(GATEWAY_IP, 53, socket.SOCK_DGRAM), dns.message.make_query("a", "A")
    for size in range(len(query.to_wire())):
        sock.send(query.to_wire()[:size])
    assert one.look_up("web.test") == [WEB]


def test_a_name_does_not_open_its_neighbours_on_the_same_address(guest, secure):
    one = guest(BY_NAME)
    assert one.look_up("web.test") == [WEB]
    assert get(one.connect(WEB, 80), "web.test").startswith(f"web.test at {WEB}")
    assert len(get(secure(one.connect(WEB, 443), "a.web.test"), "a", "/bytes/3000000")) == 3000000
    with pytest.raises(ConnectionResetError):
        get(one.connect(WEB, 80), "neighbour.test")
    with pytest.raises((ConnectionResetError, ssl.SSLEOFError)):
        secure(one.connect(WEB, 443), "neighbour.test")
    one.logged("refused neighbour.test on port 443")


def test_a_guest_with_its_own_dns_reaches_the_name_and_not_the_address_it_chose(guest):
    one = guest(Network(allow_hosts=("web.test",), dns_servers=(DNS,)))
    assert echoes(one.connect(DNS))
    sock = one.connect(OTHER, 80)
    sock.sendall(b"GET / HTTP/1.0\r\nHo")
    assert echoes(one.connect(DNS))  # Meanwhile the proxy sees half a request.
    sock.sendall(b"st: web.test\r\n\r\n")
    assert f"web.test at {WEB}".encode() in sock.makefile("rb").read()


def test_an_update_cuts_what_it_forbids_and_keeps_the_rest(guest):
    one = guest(OPEN)
    kept, cut = one.connect(WEB), one.connect(OTHER)
    one.update(Network(allow_cidrs=(WEB,)))
    assert echoes(kept)
    with pytest.raises(ConnectionResetError):
        echoes(cut)

    one.update(BY_NAME)
    assert one.look_up("web.test") == [WEB]
    routed, proxied = one.connect(WEB), one.connect(WEB, 80)
    request = b"GET / HTTP/1.1\r\nHost: web.test\r\n\r\n"
    proxied.sendall(request)
    assert proxied.recv(4096).startswith(b"HTTP/1.1 200")
    one.update(Network(allow_hosts=("web.test",)))
    assert echoes(routed)
    one.update(Network())
    for sock in routed, proxied:
        with pytest.raises((ConnectionResetError, BrokenPipeError)):
            sock.sendall(request)
            sock.recv(4096)


def test_an_update_stops_the_datagrams_of_a_peer_that_it_forbids(guest, internet):
    one, flows = guest(OPEN), []
    with ExitStack() as stack:
        for address in OTHER, WEB:
            far = stack.enter_context(internet.namespace.socket(socket.SOCK_DGRAM))
            far.settimeout(20)
            far.bind((address, 0))
            near = one.connect(*far.getsockname(), socket.SOCK_DGRAM)
            near.send(b"subscribe")
            far.connect(far.recvfrom(100)[1])
            flows.append((near, far))
        one.update(Network(allow_cidrs=(WEB,)))
        for _, far in flows:
            far.send(b"news")
    (cut, _), (kept, _) = flows
    assert kept.recv(100) == b"news"
    cut.setblocking(False)
    with pytest.raises(BlockingIOError):
        cut.recv(100)


def test_an_egress_proxy_carries_the_tcp_that_the_policy_allows(guest, internet):
    one = guest(Network(allow_hosts=("web.test",), allow_cidrs=(DNS,), proxy=TUNNEL))
    internet.tunnelled.clear()
    assert one.look_up("web.test") == [WEB] and one.refused(OTHER)
    assert echoes(one.connect(WEB)) and echoes(one.connect(DNS))
    assert get(one.connect(WEB, 80), "web.test").startswith("web.test")
    with pytest.raises(ConnectionResetError):
        get(one.connect(WEB, 80), "neighbour.test")
    assert echoes(one.connect(WEB, kind=socket.SOCK_DGRAM))
    assert internet.tunnelled == [("web.test", ECHO_PORT), (DNS, ECHO_PORT), ("web.test", 80)]


@pytest.mark.parametrize(
    ("proxy", "words"),
    [
        (EgressProxy(TUNNEL.address, "user", "wrong"), "refused the username or password"),
        (EgressProxy(TUNNEL.address), "wants other credentials"),
        (EgressProxy(f"{OTHER}:9"), f"{OTHER}:9 gave no way"),
        (EgressProxy(f"{HOST}:9"), "--allow-private"),
    ],
)
def test_nothing_goes_around_an_egress_proxy_that_fails(guest, proxy, words):
    one = guest(OPEN)
    direct = one.connect(WEB)
    one.update(Network(full_egress=True, proxy=TUNNEL))
    tunnelled = one.connect(WEB)
    assert echoes(tunnelled)
    one.update(Network(full_egress=True, proxy=proxy))
    for sock in lambda: direct, lambda: tunnelled, lambda: one.connect(WEB):
        with pytest.raises(ConnectionError):
            echoes(sock())
    one.logged(words)


def test_a_probe_leaves_a_live_half_closed_connection_alone(guest, daemon, internet):
    one = guest(OPEN)
    with internet.namespace.entered(), socket.create_server((WEB, 0)) as listener:
        near = one.connect(*listener.getsockname())
        near.shutdown(socket.SHUT_WR)
        wait_until(lambda: "FIN-WAIT-2" in one.sh("ss -tn"))
        daemon.run(one.link.probe(one.fd))
        with listener.accept()[0] as far:
            far.sendall(b"the answer")
    assert near.recv(100) == b"the answer"


def test_header_rules_send_only_their_hosts_to_the_interceptor(guest, daemon, monkeypatch):
    async def intercept(flow):
        loop = asyncio.get_running_loop()
        with await flow.dial() as server:
            seen = [flow.host, flow.port, server.getpeername()[0], flow.rules[0].headers]
        await loop.sock_recv(flow.client, 4096)
        await loop.sock_sendall(flow.client, b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(seen).encode())

    monkeypatch.setattr(daemon.egress, "interceptor", intercept)
    one = guest(Network(full_egress=True, rules=(HeaderRule("*.web.test", (("A", "b"),)),)))
    seen = json.loads(get(one.connect(OTHER, 80), "api.web.test"))
    assert seen == ["api.web.test", 80, WEB, [["A", "b"]]]
    assert get(one.connect(OTHER, 80), "web.test").startswith(f"web.test at {OTHER}")


def test_unused_chains_and_old_answers_are_dropped(guest, daemon, monkeypatch):
    monkeypatch.setattr(chains, "_MAX_IDLE_CHAINS", 1)
    monkeypatch.setattr(chains, "MAX_NAMED_ADDRESSES", 1)
    router, one = Namespace.__new__(Namespace), guest(OPEN)
    router.fd = daemon.egress._router.namespace
    for number in range(5):
        one.update(Network(allow_cidrs=(f"11.0.0.{number}",)))
    one.update(Network(allow_hosts=("web.test", "other.test")))
    assert one.look_up("web.test") and one.look_up("other.test")
    assert one.refused(WEB) and echoes(one.connect(OTHER))
    assert router.sh("nft list chains").count("chain policy") == 2


def test_the_kernel_closes_what_the_perimeter_does(daemon):
    router = Namespace.__new__(Namespace)
    router.fd = daemon.egress._router.namespace
    for address in "10.0.0.1", "169.254.169.254", "0.0.1.1", GUEST_IP, HOST:
        assert router.sh(f"nft get element ip keiki closed '{{ {address} }}'")


def test_a_default_drop_firewall_lets_sandboxes_through_and_a_flush_is_mended(guest):
    one = guest(OPEN)
    sh("""nft 'flush ruleset; add table ip filter
        add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }'""")
    try:
        assert get(one.connect(WEB, 80), "a") == f"a at {WEB} for {HOST}"
    finally:
        sh("nft delete table ip filter")


def test_a_legacy_firewall_that_starts_later_is_noticed(monkeypatch):
    monkeypatch.setattr(egress, "_POLL_SECONDS", 0.05)
    with closing(Namespace()) as host, host.entered():
        daemon = Daemon()
        try:
            for _ in range(2):  # The first may be noticed along with the daemon's own changes.
                sh("iptables-legacy -w -F FORWARD; iptables-legacy -w -P FORWARD DROP")
                wait_until(lambda: "-o keiki0 -j ACCEPT" in sh("iptables-legacy -w -S"), timeout=20)
        finally:
            daemon.stop()
        assert "keiki" not in sh("iptables-legacy -w -S")


def test_a_guest_is_cut_off_without_its_daemon_and_wired_again_by_the_next(guest, daemon):
    first = Daemon()
    with ExitStack() as stack:
        one = Guest(first, OPEN, stack)
        waiting = one.connect(WEB)
        inner = stack.enter_context(one.socket())
        inner.bind((GUEST_IP, 5000))
        inner.listen()
        local = one.connect(GUEST_IP, 5000)
        first.stop()
        wait_until(lambda: "eth0" not in one.sh("ip link"), "the link to go")

        link = daemon.egress.link("guest", Network(allow_cidrs=(WEB,)), one.log.append)
        stack.callback(daemon.call, link.close)
        daemon.run(link.rewire(one.fd))
        with pytest.raises(ConnectionError):
            waiting.recv(1)
        assert echoes(one.connect(WEB)) and one.refused(OTHER)
        local.sendall(b"still here")
        assert inner.accept()[0].recv(100) == b"still here"


@pytest.mark.parametrize(
    "places",
    [
        [(WEB, 10000 + number) for number in range(ruleset.MAX_FLOWS + 100)],
        [(GATEWAY_IP, 53)] * 2 * ruleset.DNS_BURST,
    ],
    ids=["connections", "queries"],
)
def test_a_guest_past_its_limits_is_told_and_its_siblings_go_on(guest, places):
    greedy, sibling = guest(OPEN), guest(OPEN)
    with greedy.socket(socket.SOCK_DGRAM) as sock:
        for place in places:
            sock.sendto(b"", place)
    greedy.logged("past the limit")
    assert sibling.look_up("web.test") == [WEB] and echoes(sibling.connect(WEB))
