"""The firewall of the router's namespace.

Every guest has the same address, so on the way in each packet's source becomes the index of its
link, read as an address in 0.0.0.0/8, and on the way out that is undone. A link's group names its
policy's chain. A new sandbox with a known policy therefore changes no rule.
"""

import socket
import struct
from collections.abc import Collection, Iterable
from ipaddress import IPv4Address

from keiki.network.guest import GATEWAY_IP, GUEST_IP
from keiki.network.netlink import APPEND, attribute, message, nested
from keiki.network.ranges import Ranges
from keiki.network.reach import Reach

UPLINK = "uplink"
DNS_PORT = 53
PROXY_PORT = 3128
LOG_GROUP = 1
BY_PERIMETER, BY_POLICY, BY_LIMIT = "perimeter", "policy", "limit"

MAX_FLOWS = 8192
"""Connections that one sandbox may have at once. They share the host's tracking table."""
DNS_RATE, DNS_BURST = 200, 2000
NAMED_SECONDS = 3600
"""How long an answer of the DNS proxy keeps its address open to new connections."""

OPENED = "opened"
_TABLE = "ip keiki"
_WEB = "tcp dport { 80, 443 } ct state new"
_PER_SANDBOX = "type ipv4_addr; size 65535; flags dynamic"


def _logging(reason: str) -> str:
    return f"""
    chain by_{reason} {{
        update @logged {{ ip saddr limit rate 10/second burst 50 packets }} \
            log prefix "{reason}" group {LOG_GROUP} snaplen 64 queue-threshold 1
        goto refuse
    }}"""


BASE = f"""
table {_TABLE} {{
    set closed {{ type ipv4_addr; flags interval; elements = {{ 0.0.0.0/0 }} }}
    set {OPENED} {{ type ipv4_addr; flags timeout; }}
    set flows {{ {_PER_SANDBOX}; }}
    set logged {{ {_PER_SANDBOX}, timeout; timeout 1m; }}
    set queries {{ {_PER_SANDBOX}, timeout; timeout 1m; }}
    map policies {{ type devgroup : verdict; }}
    map replies {{ type devgroup : verdict; }}

    chain set_source {{ }}
    chain set_quoted_source {{ }}
    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject
    }}
    {_logging(BY_PERIMETER)}
    {_logging(BY_POLICY)}
    {_logging(BY_LIMIT)}
    chain perimeter {{
        ip daddr @closed ip daddr != @{OPENED} goto by_{BY_PERIMETER}
    }}
    chain gateway {{
        update @queries {{ ip saddr limit rate over {DNS_RATE}/second burst {DNS_BURST} packets }} \
            goto by_{BY_LIMIT}
        meta l4proto {{ tcp, udp }} th dport {DNS_PORT} accept
        goto refuse
    }}

    # Before fragments are put together, or two guests' could be mixed.
    chain arrive {{
        type filter hook prerouting priority -450
        iifgroup != 0 goto set_source
    }}
    chain judge {{
        type filter hook prerouting priority mangle
        iifgroup 0 accept
        # A copy's share of its source's connections ends here, unseen by the far end.
        ct state invalid goto refuse
        ct status dnat accept
        ip daddr {GATEWAY_IP} goto gateway
        ct state new add @flows {{ ip saddr ct count over {MAX_FLOWS} }} goto by_{BY_LIMIT}
        iifgroup vmap @policies
        goto refuse
    }}
    chain divert {{
        type nat hook prerouting priority dstnat
        meta mark 1 meta l4proto tcp dnat to {GATEWAY_IP}:{PROXY_PORT}
    }}
    chain serve {{
        type filter hook input priority filter; policy drop
        iifgroup != 0 ip daddr {GATEWAY_IP} accept
    }}
    chain route {{
        type filter hook forward priority filter; policy drop
        oifname "{UPLINK}" accept
        # A forbidden TCP stream ends at the guest's next ACK, but datagrams need no answer.
        meta l4proto != tcp ct state established oifgroup vmap @replies
        iifname "{UPLINK}" ct state established,related accept
    }}
    chain hide {{
        type nat hook postrouting priority srcnat
        oifname "{UPLINK}" masquerade
    }}
    chain depart {{
        type filter hook postrouting priority 200
        oifgroup 0 accept
        ip daddr set {GUEST_IP}
        icmp type {{ destination-unreachable, time-exceeded }} goto set_quoted_source
    }}
}}
"""


def set_closed(closed: Ranges) -> str:
    return f"flush set {_TABLE} closed\nadd element {_TABLE} closed {{ {closed} }}"


def named_set(group: int) -> str:
    return f"named{group}"


def add_policy(group: int, reach: Reach) -> str:
    """A connection's mark says which policy has passed it, so a new one judges it afresh."""
    allowed, named = f"ip daddr @allowed{group}", f"ip daddr @{named_set(group)}"
    passed = f"ct mark set {group} accept"
    proxied = "meta mark set 1 accept"
    # Browsers fall back from QUIC to TCP, where the proxy can read the name.
    no_quic = "udp dport 443 goto refuse"
    rules = [f"ct mark {group} accept", "jump perimeter"]
    if reach.intercepts:
        rules += [f"{allowed} {_WEB} {proxied}", no_quic]
    if reach.tunnels:
        # Only a new connection can be diverted, so one that began without the tunnel ends.
        passed = f"meta l4proto != tcp {passed}"
        rules += [f"{each} meta l4proto tcp ct state new {proxied}" for each in (allowed, named)]
    rules.append(f"{allowed} {passed}")
    if reach.hosts:
        rules += [
            f"{'' if reach.resolves_itself else named} {_WEB} {proxied}",
            f"tcp dport {{ 80, 443 }} goto by_{BY_POLICY}",
            no_quic,
            f"{named} {passed}",
        ]
    rules.append(f"goto by_{BY_POLICY}")
    elements = f"elements = {{ {reach.addresses} }}" if reach.addresses else ""
    return f"""
        add set {_TABLE} allowed{group} {{ type ipv4_addr; flags interval; {elements} }}
        add set {_TABLE} {named_set(group)} {{ type ipv4_addr; flags timeout; }}
        table {_TABLE} {{ chain policy{group} {{ {"; ".join(rules)}; }}; }}
        table {_TABLE} {{ chain replies{group} {{
            ct mark != {group} ip saddr != @allowed{group} ip saddr != @{named_set(group)} drop
        }}; }}
        add element {_TABLE} policies {{ {group} : goto policy{group} }}
        add element {_TABLE} replies {{ {group} : jump replies{group} }}
    """


def delete_policy(group: int) -> str:
    return f"""
        delete element {_TABLE} policies {{ {group} }}
        delete element {_TABLE} replies {{ {group} }}
        flush chain {_TABLE} policy{group}
        flush chain {_TABLE} replies{group}
        delete chain {_TABLE} policy{group}
        delete chain {_TABLE} replies{group}
        delete set {_TABLE} allowed{group}
        delete set {_TABLE} {named_set(group)}
    """


def renew(name: str, fresh: Collection[str], stale: Iterable[str]) -> str:
    """Adding does not restart a timeout, and deleting what has timed out fails. Hence all three."""
    added = ", ".join(f"{address} timeout {NAMED_SECONDS}s" for address in fresh)
    both = ", ".join((*fresh, *stale))
    return f"""
        add element {_TABLE} {name} {{ {both} }}
        delete element {_TABLE} {name} {{ {both} }}
        add element {_TABLE} {name} {{ {added} }}
    """


def rewriting_rules() -> list[bytes]:
    """The two rules that nft's language cannot say, as a netlink batch."""
    register, incoming_link, to_network_order = 1, 4, 1
    network_header, transport_header, internet_checksum, pseudo_header = 1, 2, 1, 1
    guest = nested(2, attribute(1, IPv4Address(GUEST_IP).packed))
    set_source = (
        _expression("meta", {1: register, 2: incoming_link}),
        _expression("byteorder", {1: register, 2: register, 3: to_network_order, 4: 4, 5: 4}),
        _store(register, network_header, 12, internet_checksum, 10, pseudo_header),
    )
    # An ICMP error quotes the packet that caused it, by which the guest finds the socket.
    set_quoted_source = (
        _expression("immediate", {1: register}, guest),
        _store(register, transport_header, 8 + 12, internet_checksum, 2, 0),
    )
    begin, end, subsystem = 0x10, 0x11, struct.pack(">BBH", 0, 0, 10)
    return [
        message(begin, 0, subsystem),
        _rule("set_source", set_source),
        _rule("set_quoted_source", set_quoted_source),
        message(end, 0, subsystem),
    ]


def _store(register: int, base: int, offset: int, checksum: int, at: int, flags: int) -> bytes:
    fields = {2: base, 3: offset, 4: 4, 5: register, 6: checksum, 7: at, 8: flags}
    return _expression("payload", fields)


def _expression(name: str, numbers: dict[int, int], more: bytes = b"") -> bytes:
    fields = (attribute(kind, struct.pack(">I", value)) for kind, value in numbers.items())
    return nested(1, attribute(1, name), nested(2, *fields, more))


def _rule(chain: str, expressions: Iterable[bytes]) -> bytes:
    new_rule, family = 10 << 8 | 6, struct.pack("B3x", socket.AF_INET)
    place = attribute(1, _TABLE.split()[1]) + attribute(2, chain)
    return message(new_rule, APPEND, family, place, nested(4, *expressions))
