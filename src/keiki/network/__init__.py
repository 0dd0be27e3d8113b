"""How the host reaches a guest's ports."""

from keiki.network.mapping import PortMapping
from keiki.network.publish import PublishedPorts

__all__ = ["PortMapping", "PublishedPorts"]
