"""What a guest may reach, and how the host reaches a guest's ports."""

from keiki.network.mapping import PortMapping
from keiki.network.perimeter import Perimeter
from keiki.network.policy import EgressProxy, HeaderRule, Ingress, Network
from keiki.network.publish import PublishedPorts

__all__ = [
    "EgressProxy",
    "HeaderRule",
    "Ingress",
    "Network",
    "Perimeter",
    "PortMapping",
    "PublishedPorts",
]
