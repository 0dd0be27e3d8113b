"""E2B's `network` object: at create, in a sandbox's details, and replaced while it runs."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from keiki.api.ingress import ENVD_PORT
from keiki.core import Network
from keiki.core.secrets.placeholders import is_randomized
from keiki.errors import InvalidError
from keiki.network import EgressProxy, HeaderRule, Ingress
from keiki.network.policy import checked_network, is_range
from keiki.network.reach import reach_of

_EVERYWHERE = "0.0.0.0/0"


class _Input(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Transform(_Input):
    headers: dict[str, str] | None = None


class Rule(_Input):
    transform: Transform | None = None


class Socks(_Input):
    address: str = Field(description="The host:port of a SOCKS5 server")
    username: str | None = None
    password: str | None = None

    def proxy(self) -> EgressProxy:
        return EgressProxy(self.address, self.username or "", self.password or "")


class _Egress(_Input):
    allow_out: list[str] | None = Field(None, description="Addresses, CIDR ranges and hosts")
    deny_out: list[str] | None = Field(None, description="Addresses and CIDR ranges")
    dns_servers: list[str] | None = None
    rules: dict[str, list[Rule]] | None = None
    egress_proxy: Socks | None = None

    def policy(self, internet: bool | None, ingress: Ingress) -> Network:
        allowed = [_EVERYWHERE if each.strip() == "*" else each for each in self.allow_out or ()]
        network = Network(
            # Some clients send `true` unasked, so it means "as far as this key may".
            full_egress=False if internet is False else None,
            allow_hosts=tuple(each for each in allowed if not is_range(each)),
            allow_cidrs=tuple(filter(is_range, allowed)),
            deny_cidrs=tuple(self.deny_out or ()),
            deep_wildcards=True,
            dns_servers=None if self.dns_servers is None else tuple(self.dns_servers),
            rules=tuple(
                HeaderRule(host, tuple(((rule.transform and rule.transform.headers) or {}).items()))
                for host, rules in (self.rules or {}).items()
                for rule in rules
            ),
            proxy=self.egress_proxy.proxy() if self.egress_proxy else None,
            ingress=ingress,
        )
        if network.allow_hosts and internet is not False:
            _require_closed(checked_network(network))
        return network


class NetworkUpdate(_Egress):
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


class NetworkConfig(_Egress):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None
    https_ports: list[Annotated[int, Field(ge=1, le=65535)]] | None = None

    def ingress(self) -> Ingress:
        if ENVD_PORT in (self.https_ports or ()):
            raise InvalidError(f"httpsPorts cannot hold envd's port, {ENVD_PORT}")
        return Ingress(
            public=self.allow_public_traffic is not False,
            loopback=self.expose_localhost_ports is not False,
            mask_host=self.mask_request_host or None,
            https_ports=tuple(self.https_ports or ()),
        )


class NetworkView(TypedDict, total=False):
    allowPublicTraffic: bool
    exposeLocalhostPorts: bool
    allowOut: list[str]
    denyOut: list[str]
    dnsServers: list[str]
    egressProxy: dict[str, str]
    maskRequestHost: str
    httpsPorts: list[int]
    rules: dict[str, list[dict[str, dict[str, dict[str, str]]]]]


def at_create(config: NetworkConfig | None, internet: bool | None) -> Network:
    config = config or NetworkConfig.model_validate({})
    return config.policy(internet, config.ingress())


def view(network: Network) -> NetworkView:
    ingress = network.ingress
    shown: NetworkView = {
        "allowPublicTraffic": ingress.public,
        "exposeLocalhostPorts": ingress.loopback,
    }
    if allowed := [*network.allow_cidrs, *network.allow_hosts]:
        shown["allowOut"] = allowed
    if network.deny_cidrs:
        shown["denyOut"] = list(network.deny_cidrs)
    if network.dns_servers is not None:
        shown["dnsServers"] = list(network.dns_servers)
    if proxy := network.proxy:
        shown["egressProxy"] = {"address": proxy.address}
        if proxy.username:
            shown["egressProxy"]["username"] = proxy.username
    if ingress.mask_host:
        shown["maskRequestHost"] = ingress.mask_host
    if ingress.https_ports:
        shown["httpsPorts"] = list(ingress.https_ports)
    for rule in network.rules:
        rules = shown.setdefault("rules", {}).setdefault(rule.host, [])
        headers = {name: value for name, value in rule.headers if not is_randomized(value)}
        rules.append({"transform": {"headers": headers}})
    return shown


def _require_closed(network: Network) -> None:
    """Whoever lists hosts expects all others to be closed, and they would not be."""
    if reach_of(Network(full_egress=True, deny_cidrs=network.deny_cidrs)).resolves_all:
        raise InvalidError(
            f"allowOut names hosts, so denyOut must hold {_EVERYWHERE} (ALL_TRAFFIC)"
        )
