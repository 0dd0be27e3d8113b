"""Keeps an egress proxy's password encrypted from the request that sets it to each login."""

from contextlib import suppress
from dataclasses import replace

from keiki.core.vault import Vault
from keiki.errors import HostError
from keiki.network import EgressProxy, Network


class ProxyPasswords:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def seal(self, network: Network, before: EgressProxy | None = None) -> Network:
        """An unchanged proxy stays `before`, since a different one would cut its connections."""
        if not ((proxy := network.proxy) and proxy.password):
            return network
        with suppress(HostError):
            if before and self.unseal(before) == proxy:
                return replace(network, proxy=before)
        sealed = self._vault.seal(proxy.password, _owner(proxy))
        return replace(network, proxy=replace(proxy, password="", sealed_password=sealed))

    def unseal(self, proxy: EgressProxy) -> EgressProxy:
        if not proxy.sealed_password:
            return proxy
        password = self._vault.open(proxy.sealed_password, _owner(proxy))
        return replace(proxy, password=password, sealed_password="")


def _owner(proxy: EgressProxy) -> str:
    """Not the sandbox, since forks and snapshots inherit it."""
    return f"{proxy.username}@{proxy.address}"
