"""Who is calling, and what a scoped key lets them do. The fields are crucible's."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt

from keiki.core.records import Network
from keiki.engine.interface import Resources
from keiki.errors import ForbiddenError
from keiki.network.policy import host_pattern


class Operation(StrEnum):
    READ = "read"
    CREATE = "create"
    EXEC = "exec"
    SNAPSHOT = "snapshot"
    FORK = "fork"
    DELETE = "delete"
    # crucible's policy files may name these too.
    REGISTRY = "registry"
    CAPTURE = "capture"
    ADMIN_BACKUP = "admin_backup"
    VOLUME_BACKUP = "volume_backup"
    SECRET = "secret"
    VOLUME_KEY = "volume_key"


class Policy(BaseModel):
    """`model_dump(mode="json", exclude_defaults=True)` is its wire form. 0 means no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    operations: tuple[Operation, ...] = ()
    allow_profiles: tuple[Annotated[str, Field(pattern=r"\S")], ...] = ()
    net_allow_max: tuple[Annotated[str, AfterValidator(host_pattern)], ...] | None = None
    net_full_egress: bool = False
    max_sandboxes: NonNegativeInt = 0
    max_fork: NonNegativeInt = 0
    max_timeout_s: NonNegativeInt = 0
    max_vcpus: NonNegativeInt = 0
    max_memory_mib: NonNegativeInt = 0

    def violations(self, template: str, resources: Resources, network: Network) -> list[str]:
        """Every reason why this key may not run such a sandbox."""
        found = []
        if self.allow_profiles and template not in self.allow_profiles:
            allowed = ", ".join(self.allow_profiles)
            found.append(f"profile {template!r} is not one of this key's ({allowed})")
        if 0 < self.max_vcpus < resources.cpus:
            found.append(f"{resources.cpus} CPUs exceed this key's limit of {self.max_vcpus}")
        if 0 < self.max_memory_mib < resources.memory_mib:
            found.append(
                f"{resources.memory_mib} MiB of memory exceed "
                f"this key's limit of {self.max_memory_mib} MiB"
            )
        ranges = network.full_egress or network.allow_cidrs or network.dns_servers
        if ranges and not self.net_full_egress:
            found.append("egress to address ranges needs net_full_egress, which this key lacks")
        if network.proxy and not self.net_full_egress:
            found.append("an egress proxy needs net_full_egress, which this key lacks")
        if self.net_allow_max is not None:
            found += [
                f"host {host!r} is not in this key's net_allow_max"
                for host in network.allow_hosts
                if host not in self.net_allow_max
            ]
        return found


@dataclass(frozen=True)
class Team:
    id: str
    """A UUID."""
    name: str
    created_at: float
    banned: bool = False
    blocked: bool = False
    """A blocked team may still read and delete."""
    reason: str = ""
    max_sandboxes: int = 0
    """Running at once. 0 means no limit, here and below."""
    max_memory_mib: int = 0
    max_volume_mib: int = 0
    requests_per_second: int = 2000
    request_burst: int = 20000


@dataclass(frozen=True)
class Principal:
    team: Team
    key_id: str
    """Empty for a caller with no key."""
    policy: Policy | None = None

    def require(self, *operations: Operation) -> None:
        """Raise ForbiddenError unless the team and the key may do all of these."""
        team, policy = self.team, self.policy
        for operation in operations:
            if team.blocked and operation not in (Operation.READ, Operation.DELETE):
                raise ForbiddenError("team is blocked" + (team.reason and f": {team.reason}"))
            if policy and policy.operations and operation not in policy.operations:
                raise ForbiddenError(f"this key is not permitted to {operation}")

    def command_timeout(self, seconds: float | None) -> float | None:
        """The timeout that a command gets when it asks for `seconds`. None is unlimited."""
        if self.policy is None or not self.policy.max_timeout_s:
            return seconds
        return min(seconds or self.policy.max_timeout_s, self.policy.max_timeout_s)

    def settle_network(self, network: Network) -> Network:
        if self.policy and self.policy.net_allow_max is not None:
            network = replace(network, deep_wildcards=False)  # As the key's own patterns mean it.
        if network.full_egress is not None:
            return network
        return replace(network, full_egress=self.policy is None or self.policy.net_full_egress)

    def require_sandbox(self, template: str, resources: Resources, network: Network) -> None:
        if self.policy and (found := self.policy.violations(template, resources, network)):
            raise ForbiddenError("; ".join(found))

    def require_fork_count(self, count: int) -> None:
        if self.policy and 0 < self.policy.max_fork < count:
            limit = self.policy.max_fork
            raise ForbiddenError(f"a fork of {count} exceeds this key's limit of {limit}")
