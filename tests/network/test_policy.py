"""The policy's own answers. Nothing here sends a packet."""

import ssl
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keiki.errors import ForbiddenError, InvalidError
from keiki.network import Network, Perimeter, hello
from keiki.network.policy import Names
from keiki.network.ranges import Ranges
from keiki.network.reach import reach_of
from keiki.network.uplink import own_addresses

CLOSED = """
    0.0.0.0 0.0.1.1 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16
    169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 255.255.255.255
    :: ::1 fe80::1 fc00::1 fd00:ec2::254 ff02::1 ::ffff:10.0.0.1 ::ffff:127.0.0.1 ::10.0.0.1
    64:ff9b::169.254.169.254 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1
""".split()  # noqa: SIM905


def permitted(perimeter, *addresses, name=None):
    return [each for each in addresses if perimeter.permits(ip_address(each), name)]


def test_only_public_addresses_are_open_by_default():
    public = ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1"]
    assert permitted(Perimeter(), *CLOSED, *public, name="a.test") == public


def test_a_wide_range_does_not_open_the_host_or_metadata_but_naming_them_does():
    sensitive = ["127.0.0.1", "::1", "169.254.169.254", "100.100.100.200", "fd00:ec2::254"]
    assert permitted(Perimeter(["0.0.0.0/0", "::/0"]), *sensitive, "10.0.0.1") == ["10.0.0.1"]
    assert permitted(Perimeter([",".join(sensitive)]), *sensitive) == sensitive


def test_an_opened_name_opens_only_what_it_resolves_to():
    perimeter = Perimeter([" Mirror.Corp. ", "*.pkg.corp", "nexus"])
    for name in "mirror.corp", "a.b.pkg.corp", "nexus":
        assert permitted(perimeter, "10.0.0.1", "0.0.0.0", name=name) == ["10.0.0.1"]
    for name in None, "pkg.corp", "a.mirror.corp":
        assert not permitted(perimeter, "10.0.0.1", name=name)


@pytest.mark.parametrize("entry", ["10.0.0.0/33", "https://a.test", "a.test:443", "*", "a b"])
def test_a_bad_entry_names_the_setting(entry):
    with pytest.raises(InvalidError, match="--allow-private"):
        Perimeter([entry])


@pytest.mark.parametrize("host", ["localhost", "127.1", "0x7f000001", "[::1]", "10.0.0.1"])
async def test_the_daemon_resolves_no_closed_host_for_a_client(host):
    with pytest.raises(ForbiddenError) as caught:
        await Perimeter().resolve(host)
    assert "--allow-private" in caught.value.hint


NETWORKS = st.builds(
    lambda address, length: IPv4Network((address, length), strict=False),
    st.ip_addresses(v=4),
    st.integers(0, 32),
)


@given(st.lists(NETWORKS, max_size=4), st.lists(NETWORKS, max_size=4))
def test_ranges_agree_with_plain_membership(first, second):
    a, b = Ranges.of(first), Ranges.of(second)
    edges = {
        int(each[end]) + step for each in first + second for end in (0, -1) for step in (-1, 0, 1)
    }
    for address in (IPv4Address(edge % 2**32) for edge in edges):
        x, y = (any(address in each for each in side) for side in (first, second))
        found = [address in each for each in (a | b, a & b, a - b, ~a)]
        assert found == [x or y, x and y, x and not y, not x]


@given(st.lists(NETWORKS, max_size=3), st.ip_addresses(v=4) | st.sampled_from(CLOSED[:15]))
def test_the_firewall_and_the_daemon_close_the_same_addresses(opened, address):
    perimeter, address = Perimeter(map(str, opened)), IPv4Address(address)
    own = own_addresses()
    assert perimeter.permits(address) != (address in perimeter.closed_ranges(own))


def test_wildcards_take_one_label_or_many():
    names = ["a.test", "x.a.test", "y.x.a.test", "xa.test"]
    assert [name in Names(["*.a.test"], deep=False) for name in names] == [0, 1, 0, 0]
    assert [name in Names(["*.a.test"], deep=True) for name in names] == [0, 1, 1, 0]


def test_denying_everything_in_pieces_closes_dns_too():
    assert not reach_of(Network(True, deny_cidrs=("0.0.0.0/1", "128.0.0.0/1"))).resolves_all
    assert reach_of(Network(True, deny_cidrs=("0.0.0.0/1", "::/0"))).resolves_all


def client_hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


HELLO = client_hello("A.Test")
REQUEST = b"GET / HTTP/1.1\r\nAccept: */*\r\nHOST:  A.Test.:80 \r\n\r\nHost: b.test\r\n"


@given(st.integers(1, 600))
def test_a_hello_is_read_however_it_is_cut_into_records(size):
    pieces = [HELLO[at : at + size] for at in range(5, len(HELLO), size)]
    data = b"".join(HELLO[:3] + len(piece).to_bytes(2) + piece for piece in pieces)
    assert hello.server_name(data) == "a.test"
    with pytest.raises(hello.IncompleteError):
        hello.server_name(data[: size % len(data)])


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (REQUEST, "a.test"),
        (b"GET / HTTP/1.0\nHost: a.test\n\n", "a.test"),
        (b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n", None),
        (b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b test\r\n\r\n", None),
        (b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n", None),
        (b"GET / HTTP/1.1\r\nHost: 11.0.0.1\r\n\r\n", None),
        (b"SSH-2.0-OpenSSH\r\n", None),
        (client_hello("11.0.0.1"), None),
    ],
    ids=range(8),
)
def test_only_one_plain_name_counts(data, name):
    assert hello.server_name(data) == name


@given(st.sampled_from([HELLO, REQUEST]), st.integers(0, 200), st.binary(max_size=4))
def test_damaged_bytes_give_a_name_or_none(data, at, junk):
    with suppress(hello.IncompleteError):
        name = hello.server_name(data[:at] + junk + data[at + len(junk) :])
        assert name is None or name.isascii()
