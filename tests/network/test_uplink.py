"""What Keiki does to the host, with a bare namespace as the host."""

import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from keiki.errors import HostError
from keiki.network.uplink import Uplink
from tests.network.internet import Namespace, sh

DROPPING = """nft 'add table inet wall
    add chain inet wall forward { type filter hook forward priority 0; policy drop; }'"""


@pytest.fixture
def namespace():
    with ExitStack() as stack:

        def make():
            stack.callback((made := Namespace()).close)
            return made

        yield make


@pytest.fixture
def lans(namespace):
    """Runs the test on a host that joins two networks and does not route between them."""
    host, sides = namespace(), (namespace(), namespace())
    with host.entered():
        Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
        for number, side in enumerate(sides):
            sh(f"""ip link add lan{number} up type veth peer name eth0 netns {side.path}
                ip address add 11.0.{number}.1/24 dev lan{number}""")
            side.sh(f"""ip link set eth0 up; ip address add 11.0.{number}.2/24 dev eth0
                ip route add 11.0.0.0/16 via 11.0.{number}.1""")
        yield sides


def start(namespace):
    way = Uplink(namespace().fd)
    way.settle()
    return way


def state():
    return sh("nft list ruleset; ip -br -4 address; grep -r . /proc/sys/net/ipv4/conf/*/forwarding")


def routes_between(lans):
    """The host's own datagram, sent second, shows that the first has had its chance."""
    with ExitStack() as stack:
        sender, receiver = (stack.enter_context(lan.socket(socket.SOCK_DGRAM)) for lan in lans)
        host = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        for sock in host, receiver:
            sock.bind(("", 5000))
            sock.settimeout(20)
        sender.sendto(b"routed", ("11.0.1.2", 5000))
        sender.sendto(b"direct", ("11.0.0.1", 5000))
        host.sendto(host.recv(100), ("11.0.1.2", 5000))
        return receiver.recv(100) == b"routed"


def test_the_host_routes_for_nobody_else_until_its_operator_says_so(lans, namespace):
    way = start(namespace)
    assert not routes_between(lans)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    way.settle()
    assert routes_between(lans)
    way.remove()
    assert routes_between(lans)


def test_the_last_server_to_leave_puts_everything_back(lans, namespace):
    sh(DROPPING)
    before = state()
    first, second = start(namespace), start(namespace)
    assert first.host.network != second.host.network
    assert sh("nft list table inet wall").count("accept") == 4
    first.remove()
    assert "lan0/forwarding:1" in state() and "keiki0" not in state()
    second.remove()
    assert state() == before


def test_a_killed_server_leaves_its_guard_and_the_next_clears_up(lans, namespace):
    before = state()
    killed = start(namespace), start(namespace)
    for way in killed:
        sh(f"ip link delete {way.name}")
    assert not routes_between(lans)
    start(namespace).remove()
    assert state() == before


def test_the_addresses_avoid_the_hosts_routes(lans, namespace):
    sh("ip route add 10.0.0.0/8 dev lan0; ip route add 172.16.0.0/12 dev lan0 table 7")
    sh("ip route add 128.0.0.0/1 dev lan1")
    assert str(start(namespace).host) == "192.168.252.1/30"
    sh("ip route add 192.168.0.0/16 dev lan0; ip route add 198.18.0.0/15 dev lan0")
    with pytest.raises(HostError, match="has routes into all of"):
        start(namespace)
