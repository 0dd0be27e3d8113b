"""The stated limits on a request, checked before any work starts."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keiki.core.records import SandboxSpec
from keiki.errors import InvalidError
from keiki.network import PortMapping
from keiki.network.policy import checked_network

MAX_FORK_COUNT = 100
MAX_TIMEOUT_SECONDS = 365 * 24 * 3600
MAX_RETENTION_SECONDS = 10 * MAX_TIMEOUT_SECONDS
MAX_CPUS = 32
MIN_MEMORY_MIB = 64
MAX_MEMORY_MIB = 65536
MAX_DISK_MIB = 1024 * 1024
MAX_METADATA_BYTES = 64 * 1024
MAX_ENV_BYTES = 512 * 1024
MAX_ENV_ENTRY_BYTES = 128 * 1024 - 2  # The kernel refuses to exec with a longer NAME=value.
MAX_PUBLISHED_PORTS = 128


def check_range(what: str, value: float | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise InvalidError(f"{what} must be from {low} to {high}, not {value}")


def check_timeout(seconds: float | None) -> None:
    check_range("timeout in seconds", seconds, 0, MAX_TIMEOUT_SECONDS)


def check_count(count: int) -> None:
    check_range("count", count, 1, MAX_FORK_COUNT)


def check_publish(publish: Sequence[PortMapping]) -> None:
    check_range("the number of published ports", len(publish), 0, MAX_PUBLISHED_PORTS)
    seen = set()
    for mapping in publish:
        check_range("host_port", mapping.host_port, 1, 65535)
        check_range("guest_port", mapping.guest_port, 1, 65535)
        if mapping.protocol not in ("tcp", "udp"):
            raise InvalidError(f"protocol must be tcp or udp, not {mapping.protocol!r}")
        try:
            address = ipaddress.ip_address(mapping.host_ip) if mapping.host_ip else None
        except ValueError:
            raise InvalidError(f"host_ip {mapping.host_ip!r} is not an IP address") from None
        if (place := (address, mapping.host_port, mapping.protocol)) in seen:
            raise InvalidError(f"host port {mapping.host_port} is published twice")
        seen.add(place)


def check_retention(seconds: float | None) -> None:
    check_range("paused retention in seconds", seconds, 0, MAX_RETENTION_SECONDS)


def check_env(env: Mapping[str, str]) -> None:
    _check_size("the environment", env, MAX_ENV_BYTES)
    for name, value in env.items():
        what = f"environment variable {name[:100]!r}"
        if not name or "=" in name or "\0" in name or "\0" in value:
            raise InvalidError(f"{what} needs a name without '=', and no NUL")
        _check_size(what, {name: value}, MAX_ENV_ENTRY_BYTES)


def check_metadata(metadata: Mapping[str, str]) -> None:
    _check_size("metadata", metadata, MAX_METADATA_BYTES)


def checked_spec(spec: SandboxSpec) -> SandboxSpec:
    """The spec in canonical form."""
    check_timeout(spec.timeout)
    check_range("the number of CPUs", spec.cpus, 1, MAX_CPUS)
    check_range("memory in MiB", spec.memory_mib, MIN_MEMORY_MIB, MAX_MEMORY_MIB)
    check_range("disk in MiB", spec.min_disk_mib, 0, MAX_DISK_MIB)
    check_publish(spec.publish)
    check_metadata(spec.metadata)
    check_retention(spec.lifecycle.paused_retention)
    if spec.lifecycle.auto_resume and not spec.lifecycle.pause_memory:
        raise InvalidError("auto-resume needs a pause that keeps memory")
    return replace(spec, network=checked_network(spec.network))


def _check_size(what: str, entries: Mapping[str, str], limit: int) -> None:
    try:
        size = sum(len(name.encode()) + len(value.encode()) for name, value in entries.items())
    except UnicodeEncodeError:
        raise InvalidError(f"{what} is not valid Unicode") from None
    if size > limit:
        raise InvalidError(f"{what} takes {size} bytes; the limit is {limit}")
