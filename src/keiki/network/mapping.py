from dataclasses import dataclass


@dataclass(frozen=True)
class PortMapping:
    host_port: int
    guest_port: int
    protocol: str = "tcp"
    """`tcp` or `udp`."""
    host_ip: str = ""
    """Empty binds where the daemon listens."""
