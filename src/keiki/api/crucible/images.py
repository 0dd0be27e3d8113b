"""OCI images: pull, import, list and delete, and what a create takes from one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from pydantic import BaseModel, Field

from keiki.api.common import Call, RouteTable, StatusError, body_chunks
from keiki.api.crucible.service import ServiceSpec
from keiki.core import Operation, PortMapping, SandboxSpec, agent
from keiki.core.templates import TEMPLATE_PREFIX, Credentials, Image, ImageError, Pull

routes = RouteTable()

_ONE = "/images/{ref:.+}"


class RegistryAuth(BaseModel):
    username: str = ""
    secret: str = ""


class PullRequest(BaseModel):
    ref: str = Field(min_length=1)
    registry_auth: RegistryAuth | None = None


class ImportQuery(BaseModel):
    tag: str | None = None


class ImageResponse(BaseModel):
    digest: str
    size_bytes: int
    content_bytes: int
    entries: int
    source_ref: str | None
    converted_at_unix_ms: int
    entrypoint: list[str] | None
    cmd: list[str] | None
    exposed_ports: list[str] | None

    @classmethod
    def of(cls, image: Image) -> Self:
        config = image.config
        return cls(
            digest=image.digest,
            size_bytes=image.content_bytes,
            content_bytes=image.content_bytes,
            entries=image.entries,
            source_ref=next(iter(image.names), None),
            converted_at_unix_ms=int(image.created_at * 1000),
            entrypoint=list(config.entrypoint) or None,
            cmd=list(config.cmd) or None,
            exposed_ports=[f"{port}/{protocol}" for port, protocol in config.ports] or None,
        )


class ImageList(BaseModel):
    images: list[ImageResponse]


@contextmanager
def _as_bad_gateway() -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        hint = f" ({error.hint})" if error.hint else ""
        raise StatusError(502, error.message + hint) from None


async def pull(call: Call, name: str, auth: RegistryAuth | None, when: Pull) -> Image:
    credentials = Credentials(auth.username, auth.secret) if auth and auth.secret else None
    with _as_bad_gateway():
        return await call.core.library.images.pull(call.caller, name, credentials, when)


def with_image(
    spec: SandboxSpec,
    image: Image,
    service: ServiceSpec | None,
    env: dict[str, str] | None,
    publish_all: bool,
) -> SandboxSpec:
    """The image's command runs as the service. What the request says wins, field by field."""
    config = image.config
    asked = spec.service or agent.ServiceSpec((*config.entrypoint, *config.cmd), env=env or {})
    merged = replace(
        asked,
        env={**config.env, **asked.env},
        env_exact=True,
        cwd=asked.cwd if service and service.cwd else config.workdir or "/",
        user=asked.user or config.user,
        stop_signal=(not (service and service.stop_signal) and config.stop_signal)
        or asked.stop_signal,
    )
    taken = {port for each in spec.publish for port in (each.guest_port, each.host_port)}
    exposed = [port for port, protocol in config.ports if protocol == "tcp" and publish_all]
    return replace(
        spec,
        template=TEMPLATE_PREFIX + image.digest,
        profile=None,
        service=merged if merged.argv else None,
        publish=(*spec.publish, *(PortMapping(p, p) for p in exposed if p not in taken)),
    )


@routes.add("POST", "/images", verb=Operation.CREATE, status=201, errors=(502, 503))
async def pull_image(call: Call, body: PullRequest) -> ImageResponse:
    """Pull an image from its registry. The credentials are used once, and not kept."""
    return ImageResponse.of(await pull(call, body.ref, body.registry_auth, "always"))


@routes.add(
    "POST",
    "/images/import",
    verb=Operation.CREATE,
    status=201,
    errors=(502, 503),
    consumes="application/x-tar",
)
async def import_image(call: Call, query: ImportQuery) -> ImageResponse:
    """Import the output of `docker save`, or an OCI archive."""
    with _as_bad_gateway():
        images = call.core.library.images
        return ImageResponse.of(
            await images.load(call.caller, body_chunks(call.request), query.tag)
        )


@routes.add("GET", "/images", verb=Operation.READ)
async def list_images(call: Call) -> ImageList:
    """List the team's images."""
    return ImageList(images=list(map(ImageResponse.of, call.core.library.images.all(call.caller))))


@routes.add("GET", _ONE, verb=Operation.READ, errors=(404, 409))
async def get_image(call: Call, reference: str) -> ImageResponse:
    """Show an image, by its name, its digest or the start of that."""
    return ImageResponse.of(call.core.library.images.get(call.caller, reference))


@routes.add("DELETE", _ONE, verb=Operation.DELETE, status=204, errors=(404, 409))
async def delete_image(call: Call, reference: str) -> None:
    """Delete an image. Its sandboxes and templates go on."""
    await call.core.library.images.delete(call.caller, reference)
