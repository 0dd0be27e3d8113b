"""Create, show, delete, sleep and wake."""

from datetime import UTC, datetime
from ipaddress import IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from keiki import core
from keiki.api.common import Call, RouteTable, StatusError
from keiki.api.crucible import images
from keiki.api.crucible.dialect import SANDBOX_PREFIX, SNAPSHOT_PREFIX, SandboxId
from keiki.api.crucible.fields import GUEST_WORKDIR, Environment, Timeout, positive
from keiki.api.crucible.service import ServiceSpec
from keiki.core import Operation, Sandbox, SandboxSpec, mounts
from keiki.core.records import BASE
from keiki.errors import InvalidError
from keiki.network.guest import GATEWAY_IP, GUEST_IP
from keiki.network.policy import host_pattern

routes = RouteTable()

DEFAULT_VCPUS = 1
DEFAULT_MEMORY_MIB = 512
_MIB = 1 << 20

Port = Annotated[int, Field(ge=1, le=65535)]


class PortMapping(BaseModel):
    host_ip: str | None = Field(None, description="Defaults to where the server listens.")
    host_port: Port
    guest_port: Port
    protocol: Literal["tcp", "udp", ""] | None = None


def published_ports(mappings: list[PortMapping] | None) -> tuple[core.PortMapping, ...]:
    return tuple(
        core.PortMapping(
            each.host_port, each.guest_port, each.protocol or "tcp", each.host_ip or ""
        )
        for each in mappings or ()
    )


def _ipv4_prefix(text: str) -> str:
    return str(IPv4Network(text, strict=False))


class NetworkRequest(BaseModel):
    enabled: bool | None = None
    allowlist: list[Annotated[str, AfterValidator(host_pattern)]] | None = None
    full_egress: bool | None = None
    allowlist_cidr: list[Annotated[str, AfterValidator(_ipv4_prefix)]] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.enabled) != bool(self.allowlist or self.full_egress or self.allowlist_cidr):
            raise ValueError(
                "enabled and one of allowlist, full_egress, allowlist_cidr go together"
            )
        return self

    def policy(self) -> core.Network:
        return core.Network(
            full_egress=bool(self.full_egress),
            allow_hosts=tuple(self.allowlist or ()),
            allow_cidrs=tuple(self.allowlist_cidr or ()),
        )


class NetworkResponse(BaseModel):
    enabled: bool
    guest_ip: str
    gateway: str
    allowlist: list[str] | None = None

    @classmethod
    def of(cls, network: core.Network) -> Self | None:
        if not (network.full_egress or network.allow_hosts or network.allow_cidrs):
            return None
        hosts = list(network.allow_hosts) or None
        return cls(enabled=True, guest_ip=GUEST_IP, gateway=GATEWAY_IP, allowlist=hosts)


class ImageRef(BaseModel):
    path: str | None = None
    oci: str | None = None

    @model_validator(mode="after")
    def _name_one(self) -> Self:
        if bool(self.path) == bool(self.oci):
            raise ValueError("set exactly one of path and oci")
        return self


class VolumeMount(BaseModel):
    name: str = Field(min_length=1)
    path: str = Field(pattern="^/")


class CreateSandboxRequest(BaseModel):
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_bytes: int | None = Field(None, description="The least disk that it needs.")
    timeout_s: Timeout | None = None
    profile: str | None = None
    service: ServiceSpec | None = None
    env: Environment | None = Field(None, description="Laid over the service's own.")
    publish: list[PortMapping] | None = None
    network: NetworkRequest | None = None
    boot_args: str | None = None
    image: ImageRef | None = None
    pull: Literal["missing", "always", "never", ""] | None = None
    registry_auth: images.RegistryAuth | None = None
    publish_all: bool | None = None
    volumes: list[VolumeMount] | None = None

    def refuse_what_has_no_effect(self) -> None:
        if self.image and self.image.path:
            raise StatusError(501, "Keiki takes no image.path; send it to /images/import")
        if self.publish_all and not self.image:
            raise InvalidError("publish_all is for an image's ports, and none was given")
        if self.boot_args:
            raise StatusError(501, "Keiki takes no boot_args: sandboxes share the host's kernel")
        if self.env and not (self.service or self.image):
            raise InvalidError("env is for a service, and none was given", hint="pass it to exec")


class SandboxResponse(BaseModel):
    id: str
    vcpus: int
    memory_mib: int
    workdir: str = Field(description="Where commands start, inside the sandbox.")
    created_at: datetime
    profile: str | None = None
    source_snapshot_id: str | None = None
    published: list[PortMapping] | None = None
    network: NetworkResponse | None = None

    @classmethod
    def of(cls, sandbox: Sandbox) -> Self:
        source = sandbox.source_snapshot_id
        published = [
            PortMapping.model_validate({**vars(mapping), "host_ip": mapping.host_ip or None})
            for mapping in sandbox.published
        ]
        return cls(
            id=SANDBOX_PREFIX + sandbox.id,
            vcpus=sandbox.resources.cpus,
            memory_mib=sandbox.resources.memory_mib,
            workdir=GUEST_WORKDIR,
            created_at=datetime.fromtimestamp(sandbox.created_at, UTC),
            profile=sandbox.profile,
            source_snapshot_id=SNAPSHOT_PREFIX + source if source else None,
            published=published or None,
            network=NetworkResponse.of(sandbox.network),
        )


class SandboxList(BaseModel):
    sandboxes: list[SandboxResponse]

    @classmethod
    def of(cls, sandboxes: list[Sandbox]) -> Self:
        return cls(sandboxes=[SandboxResponse.of(sandbox) for sandbox in sandboxes])


class SleepState(BaseModel):
    id: str
    state: Literal["asleep", "running"]


@routes.add(
    "POST", "/sandboxes", verb=Operation.CREATE, status=201, errors=(404, 409, 501, 502, 503)
)
async def create_sandbox(call: Call, body: CreateSandboxRequest) -> SandboxResponse:
    """Create a sandbox, and answer once it is ready."""
    body.refuse_what_has_no_effect()
    ceiling = call.caller.policy and call.caller.policy.max_memory_mib
    default_mib = min(DEFAULT_MEMORY_MIB, ceiling or DEFAULT_MEMORY_MIB)
    spec = SandboxSpec(
        template=body.profile or BASE,
        profile=body.profile or None,
        timeout=positive(body.timeout_s),
        cpus=positive(body.vcpus) or DEFAULT_VCPUS,
        memory_mib=positive(body.memory_mib) or default_mib,
        min_disk_mib=((positive(body.disk_bytes) or 0) + _MIB - 1) // _MIB,
        mounts=tuple(
            mounts.VolumeMount(name=each.name, path=each.path, exclusive=True)
            for each in body.volumes or ()
        ),
        publish=published_ports(body.publish),
        network=body.network.policy() if body.network else core.Network(),
        service=body.service.for_agent(body.env) if body.service else None,
    )
    if body.image and body.image.oci:
        image = await images.pull(call, body.image.oci, body.registry_auth, body.pull or "missing")
        spec = images.with_image(spec, image, body.service, body.env, bool(body.publish_all))
    return SandboxResponse.of(await call.core.create(call.caller, spec))


@routes.add("GET", "/sandboxes", verb=Operation.READ)
async def list_sandboxes(call: Call) -> SandboxList:
    """List the team's sandboxes, running or asleep, oldest first."""
    return SandboxList.of(call.core.list_sandboxes(call.caller, newest_first=False).items)


@routes.add("GET", "/sandboxes/{id}", verb=Operation.READ, errors=(404,))
async def get_sandbox(call: Call, sandbox_id: SandboxId) -> SandboxResponse:
    """Show a sandbox."""
    return SandboxResponse.of(call.core.get(call.caller, sandbox_id))


@routes.add("DELETE", "/sandboxes/{id}", verb=Operation.DELETE, status=204, errors=(404,))
async def delete_sandbox(call: Call, sandbox_id: SandboxId) -> None:
    """Kill a sandbox. Its snapshots, forks and logs stay."""
    await call.core.kill(call.caller, sandbox_id)


@routes.add("POST", "/sandboxes/{id}/sleep", verb=Operation.SNAPSHOT, errors=(404, 409, 503))
async def sleep_sandbox(call: Call, sandbox_id: SandboxId) -> SleepState:
    """Store a sandbox on disk, so that it holds no process and no memory."""
    await call.core.pause(call.caller, sandbox_id)
    return SleepState(id=SANDBOX_PREFIX + sandbox_id, state="asleep")


@routes.add("POST", "/sandboxes/{id}/wake", verb=Operation.CREATE, errors=(404, 409, 503))
async def wake_sandbox(call: Call, sandbox_id: SandboxId) -> SleepState:
    """Continue a sleeping sandbox under the same ID."""
    await call.core.resume(call.caller, sandbox_id)
    return SleepState(id=SANDBOX_PREFIX + sandbox_id, state="running")
