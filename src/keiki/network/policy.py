"""What a sandbox may reach and who may reach it: one model for both dialects."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, ip_network

from keiki.errors import InvalidError

MAX_RULES = 1024
MAX_DNS_SERVERS = 10
MAX_HTTPS_PORTS = 128
MAX_HEADER_BYTES = 256 * 1024

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST_PATTERN = re.compile(rf"(?:\*|{_LABEL})(?:\.{_LABEL})+")
_AUTHORITY = re.compile(r"(?:[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{1,5})?")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]*")


class _InvalidValueError(InvalidError, ValueError):
    """pydantic reports a ValueError with the name of its field."""


@dataclass(frozen=True)
class Ingress:
    public: bool = True
    """False asks for the sandbox's traffic token."""
    loopback: bool = True
    """Whether servers that listen only on the guest's loopback can be reached."""
    mask_host: str | None = None
    """The Host header that the guest sees. `${PORT}` stands for the port."""
    https_ports: tuple[int, ...] = ()

    def host_for(self, port: int) -> str | None:
        return self.mask_host and self.mask_host.replace("${PORT}", str(port))


@dataclass(frozen=True)
class HeaderRule:
    """Headers to set on requests to a host. It does not allow that host."""

    host: str
    headers: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class EgressProxy:
    """A SOCKS5 server of the client's own, which carries all the TCP that the policy allows."""

    address: str
    username: str = ""
    password: str = field(default="", repr=False)
    sealed_password: str = field(default="", repr=False)
    """A sandbox's or a snapshot's record holds this in place of `password`."""

    @property
    def place(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host, int(port)


@dataclass(frozen=True)
class Network:
    """Checked against the key's policy, kept and inherited. Allowing beats denying."""

    full_egress: bool | None = False
    """None asks for it if the key may have it. A sandbox's own record never holds None."""
    allow_hosts: tuple[str, ...] = ()
    allow_cidrs: tuple[str, ...] = ()
    deny_cidrs: tuple[str, ...] = ()
    deep_wildcards: bool = False
    """Whether `*` stands for one or more labels, as in E2B, or for exactly one, as in crucible."""
    dns_servers: tuple[str, ...] | None = None
    """Given when the guest finds the addresses of `allow_hosts` itself. These are open to it."""
    rules: tuple[HeaderRule, ...] = ()
    proxy: EgressProxy | None = None
    ingress: Ingress = Ingress()

    def without_egress(self) -> "Network":
        return Network(ingress=self.ingress)


class Names:
    """A set of host patterns. A wildcard never matches the bare domain."""

    def __init__(self, patterns: Iterable[str], *, deep: bool) -> None:
        self._patterns = frozenset(patterns)
        self._deep = deep

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, name: str) -> bool:
        return self.match(name) is not None

    def match(self, name: str) -> str | None:
        """The most specific pattern for a lowercase name that has no final dot."""
        if name in self._patterns:
            return name
        while name := name.partition(".")[2]:
            if (wildcard := f"*.{name}") in self._patterns:
                return wildcard
            if not self._deep:
                break
        return None


def host_pattern(text: str) -> str:
    """The canonical form of `example.com` or `*.example.com`."""
    pattern = text.strip().lower().removesuffix(".")
    if len(pattern) > 253 or not _HOST_PATTERN.fullmatch(pattern):
        raise _InvalidValueError(f"{text[:260]!r} is not a host such as a.example or *.a.example")
    return pattern


def is_range(text: str) -> bool:
    """Whether it is meant as an address or a range. No top-level domain is a number."""
    return "/" in text or ":" in text or text.strip().rpartition(".")[2].isdigit()


def checked_network(network: Network) -> Network:
    """The policy in canonical form. Raises InvalidError."""
    lists = (network.allow_hosts, network.allow_cidrs, network.deny_cidrs, network.rules)
    _check_count("network rules", sum(map(len, lists)), MAX_RULES)
    servers = network.dns_servers
    _check_count("DNS servers", len(servers or ()), MAX_DNS_SERVERS)
    return replace(
        network,
        allow_hosts=tuple(dict.fromkeys(map(host_pattern, network.allow_hosts))),
        allow_cidrs=tuple(dict.fromkeys(map(_checked_range, network.allow_cidrs))),
        deny_cidrs=tuple(dict.fromkeys(map(_checked_range, network.deny_cidrs))),
        dns_servers=servers and tuple(map(_checked_server, servers)),
        rules=_checked_rules(network.rules),
        proxy=network.proxy and _checked_proxy(network.proxy),
        ingress=_checked_ingress(network.ingress),
    )


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidError(f"the number of {what} must be from 0 to {limit}, not {count}")


def _checked_range(text: str) -> str:
    try:
        ip_network(text.strip(), strict=False)
    except ValueError:
        raise InvalidError(f"{text[:100]!r} is not an address or a CIDR range") from None
    return text.strip()


def _checked_server(text: str) -> str:
    try:
        return str(IPv4Address(text.strip()))
    except ValueError:
        raise InvalidError(f"DNS server {text[:100]!r} is not an IPv4 address") from None


def _checked_rules(rules: tuple[HeaderRule, ...]) -> tuple[HeaderRule, ...]:
    headers = [header for rule in rules for header in rule.headers]
    size = sum(len(name) + len(value) for name, value in headers)
    _check_count("characters in the rules' headers", size, MAX_HEADER_BYTES)
    for name, value in headers:
        if not _HEADER_NAME.fullmatch(name):
            raise InvalidError(f"{name[:100]!r} cannot name a header")
        if not _HEADER_VALUE.fullmatch(value):
            raise InvalidError(f"the value of the header {name[:100]} holds a control character")
    return tuple(replace(rule, host=host_pattern(rule.host)) for rule in rules)


def _checked_proxy(proxy: EgressProxy) -> EgressProxy:
    address = proxy.address.strip().lower()
    port = address.rpartition(":")[2]
    if not (
        _AUTHORITY.fullmatch(address)
        and ":" in address
        and port.isdigit()
        and 0 < int(port) < 65536
    ):
        raise InvalidError("the egress proxy's address must be host:port, as in a.example:1080")
    if proxy.password and not proxy.username:
        raise InvalidError("the egress proxy's password needs a username")
    for name, text in ("username", proxy.username), ("password", proxy.password):
        if not _HEADER_VALUE.fullmatch(text):
            raise InvalidError(f"the egress proxy's {name} holds a control character")
        _check_count(f"bytes in the egress proxy's {name}", len(text.encode()), 255)
    return replace(proxy, address=address)


def _checked_ingress(ingress: Ingress) -> Ingress:
    if (host := ingress.host_for(65535)) and not _AUTHORITY.fullmatch(host):
        raise InvalidError(f"the host mask {ingress.mask_host!r:.100} is not a host or host:port")
    _check_count("HTTPS ports", len(ingress.https_ports), MAX_HTTPS_PORTS)
    for port in ingress.https_ports:
        if not 1 <= port <= 65535:
            raise InvalidError(f"an HTTPS port must be from 1 to 65535, not {port}")
    return ingress
