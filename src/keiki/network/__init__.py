"""How the host reaches a guest's ports."""

from keiki.network.mapping import PortMapping

__all__ = ["PortMapping"]
