"""Answers a guest's DNS query by its policy. Importing this is slow, so it waits for a query."""

import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address

import dns.asyncresolver
import dns.exception
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdataset
import dns.resolver
import dns.reversename
import dns.rrset
from dns.rdatatype import RdataType

from keiki.errors import KeikiError
from keiki.network import refusals
from keiki.network.chains import NamedAddresses
from keiki.network.link import Link
from keiki.network.perimeter import PUBLIC, Perimeter, lookup

MAX_ADDRESSES = 32
MAX_TTL_SECONDS = 300

_CONFIGURATION = "/etc/resolv.conf"
_CACHED_ANSWERS = 4096
_UPSTREAM_SECONDS = 4.5  # Just under the wait of a guest's C library.
_PLAIN_UDP_BYTES, _EDNS_UDP_BYTES = 512, 1232
# Guests have no IPv6, and service records carry addresses and keys that hide a TLS server's name.
_WITHHELD = (RdataType.AAAA, RdataType.HTTPS, RdataType.SVCB)


class Resolver:
    """Asks the host's own DNS servers. Only the name and type of a query leave the host."""

    def __init__(self, perimeter: Perimeter, opened: NamedAddresses) -> None:
        self._perimeter = perimeter
        self._opened = opened
        self._upstream: tuple[object, dns.asyncresolver.Resolver] | None = None

    async def answer(self, link: Link, data: bytes, *, stream: bool) -> bytes | None:
        """None if it is not a query."""
        try:
            query = dns.message.from_wire(data)
            reply = dns.message.make_response(query, True, our_payload=_EDNS_UDP_BYTES, pad=0)
        except (dns.exception.DNSException, ValueError):
            return None
        try:
            reply.set_rcode(await self._fill(link, query, reply))
        except dns.resolver.NXDOMAIN:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        except (dns.exception.DNSException, OSError, KeikiError):
            reply.set_rcode(dns.rcode.SERVFAIL)
        room = 65535 if stream else min(max(query.payload, _PLAIN_UDP_BYTES), _EDNS_UDP_BYTES)
        return reply.to_wire(max_size=room, prefer_truncation=True, want_shuffle=False)

    async def addresses(self, link: Link, name: str) -> list[str]:
        """Those of a name that the perimeter permits. Empty if it cannot be resolved."""
        with suppress(dns.exception.DNSException, OSError):
            return (await self._permitted(link, dns.name.from_text(name), name))[0]
        return []

    async def _fill(
        self, link: Link, query: dns.message.Message, reply: dns.message.Message
    ) -> dns.rcode.Rcode:
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            return dns.rcode.NOTIMP
        (question,) = query.question
        if question.rdclass != dns.rdataclass.IN:
            return dns.rcode.NOTIMP
        subject, chain = question.name.canonicalize(), link.chain
        # A dot inside a label comes out escaped, and must not pass for the end of one.
        name = subject.to_text(omit_final_dot=True)
        listed = "\\" not in name and name in chain.reach.names
        if not (listed or chain.reach.resolves_all):
            link.report(f"refused to look up {name}: {refusals.BY_POLICY}")
            return dns.rcode.NXDOMAIN
        if _is_private_reverse(subject):
            return dns.rcode.NXDOMAIN
        if question.rdtype == RdataType.A:
            addresses, ttl = await self._permitted(link, subject, name)
            names = dict.fromkeys(addresses, name)
            if name in self._perimeter.names:
                await self._opened.open(names)
            if listed:
                await chain.named.open(names)
            if addresses:
                reply.answer.append(dns.rrset.from_text(question.name, ttl, "IN", "A", *addresses))
        elif question.rdtype not in _WITHHELD and (
            records := await self._ask(subject, question.rdtype)
        ):
            ttl = min(records.ttl, MAX_TTL_SECONDS)
            reply.answer.append(dns.rrset.from_rdata(question.name, ttl, *records))
        return dns.rcode.NOERROR

    async def _permitted(
        self, link: Link, subject: dns.name.Name, name: str
    ) -> tuple[list[str], int]:
        if name in self._perimeter.names:
            # As the host finds it, which may be in /etc/hosts or under a search domain.
            try:
                found, ttl = await lookup(name, socket.AF_INET), MAX_TTL_SECONDS // 10
            except socket.gaierror as error:
                raise (
                    error if error.errno == socket.EAI_AGAIN else dns.resolver.NXDOMAIN
                ) from None
        else:
            records = await self._ask(subject, RdataType.A)
            found, ttl = [each.to_text() for each in records or ()], records.ttl if records else 0
        del found[MAX_ADDRESSES:]
        permitted = [each for each in found if self._perimeter.permits(IPv4Address(each), name)]
        if found and not permitted:
            link.report(f"refused {name}: {refusals.by_perimeter(name, found[0])}")
        return permitted, min(ttl, MAX_TTL_SECONDS)

    async def _ask(self, subject: dns.name.Name, kind: RdataType) -> dns.rdataset.Rdataset | None:
        status = os.stat(_CONFIGURATION)
        version = (status.st_ino, status.st_mtime_ns)
        if self._upstream is None or self._upstream[0] != version:
            resolver = dns.asyncresolver.Resolver(_CONFIGURATION)
            resolver.cache = dns.resolver.LRUCache(_CACHED_ANSWERS)
            self._upstream = version, resolver
        answer = await self._upstream[1].resolve(
            subject, kind, raise_on_no_answer=False, lifetime=_UPSTREAM_SECONDS
        )
        return answer.rrset


def _is_private_reverse(subject: dns.name.Name) -> bool:
    """The host's DNS may know the names of the machines around it."""
    if not subject.is_subdomain(dns.reversename.ipv4_reverse_domain):
        return subject.is_subdomain(dns.reversename.ipv6_reverse_domain)
    try:
        return IPv4Address(dns.reversename.to_address(subject)) not in PUBLIC
    except (dns.exception.DNSException, ValueError):
        return True
