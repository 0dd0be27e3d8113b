"""Each team's OCI images. Teams share none, since one may have needed credentials."""

import asyncio
import re
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NoReturn
from weakref import WeakValueDictionary

from keiki.core import limits
from keiki.core.held import Held
from keiki.core.ids import new_id
from keiki.core.policy import Operation, Principal
from keiki.core.records import Network
from keiki.core.snapshots import Stored
from keiki.core.startup import BASE_RESOURCES
from keiki.core.templates import uploads
from keiki.core.templates.build_log import BuildLog
from keiki.core.templates.records import Context, Image
from keiki.core.templates.shelf import Shelf
from keiki.core.templates.workshop import Order, Workshop
from keiki.engine.interface import Engine
from keiki.errors import ConflictError, ForbiddenError, HostError, InvalidError, NotFoundError
from keiki.images import oci

Pull = Literal["missing", "always", "never"]

MAX_ARCHIVE_BYTES = 64 << 30
TEMPLATE_PREFIX = "image@"
"""This and an image's digest name a template."""

_DIGEST_PREFIX = re.compile(r"(?:sha256:)?([0-9a-f]{4,64})")
_TRANSFERS_AT_ONCE = 4
_WARMING_SIZE = replace(BASE_RESOURCES, cpus=1, memory_mib=limits.MIN_MEMORY_MIB)


class ImageNotFoundError(NotFoundError):
    pass


class Images:
    def __init__(
        self, engine: Engine, shelf: Shelf, workshop: Workshop, scratch: Path, dial: oci.Dial
    ) -> None:
        self._engine = engine
        self._shelf = shelf
        self._workshop = workshop
        self._scratch = scratch
        self._dial = dial
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._transfers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def all(self, caller: Principal) -> list[Image]:
        caller.require(Operation.READ)
        return self._of_team(caller)

    def get(self, caller: Principal, reference: str) -> Image:
        """`reference` is a name, a digest or the start of one."""
        caller.require(Operation.READ)
        return self._find(caller, reference) or _missing(reference)

    async def delete(self, caller: Principal, reference: str) -> None:
        """Its sandboxes and templates go on."""
        caller.require(Operation.DELETE)
        image = self._find(caller, reference) or _missing(reference)
        await self._shelf.save(gone=[image])
        self._shelf.images.pop(image.id, None)
        await self._shelf.collect()

    async def pull(
        self,
        caller: Principal,
        name: str,
        credentials: oci.Credentials | None = None,
        when: Pull = "always",
        *,
        for_build: bool = False,
    ) -> Image:
        """Raises ImageError if the registry is closed to clients, or does not give the image."""
        image = await self._pull(caller, name, credentials, when, for_build)
        if image.only_for_builds and not for_build:
            image.only_for_builds = False
            await self._shelf.save(image)
        return image

    async def forget_unused(self) -> None:
        """Drop the images that builds pulled, and that none has any more."""
        shelf, used, pulling = self._shelf, set[str](), set[str | None]()
        for template in shelf.templates.values():
            for build in shelf.kept_builds(template):
                used.update(build.layers[:1])
                if not build.layers:
                    pulling.add(template.team_id)
        unused = [
            shelf.images.pop(image.id)
            for image in list(shelf.images.values())
            if image.only_for_builds
            and image.layers[0] not in used
            and image.team_id not in pulling
        ]
        with suppress(HostError):  # The next start drops them again.
            await shelf.save(gone=unused)

    async def _pull(
        self,
        caller: Principal,
        name: str,
        credentials: oci.Credentials | None,
        when: Pull,
        for_build: bool,
    ) -> Image:
        _require_any_image(caller)
        if when != "always" and (image := self._find(caller, name)):
            return image
        if when == "never":
            _missing(name)
        reference = oci.Reference.parse(name)
        full_name = str(reference)
        async with self._turns.setdefault((caller.team.id, full_name), asyncio.Lock()):
            if when == "missing" and (image := self._find(caller, full_name)):
                return image
            async with self._transfer(caller), oci.workspace(self._scratch) as space:
                digest = await space.resolve(reference, credentials, self._dial)
                if not self._with_digest(caller, digest):
                    await space.download(reference, digest, self._dial)
                return await self._add(caller, space, digest, [full_name], for_build=for_build)

    async def load(self, caller: Principal, data: AsyncIterable[bytes], name: str | None) -> Image:
        """Import an archive. With no `name`, the image takes those that the archive gives it."""
        _require_any_image(caller)
        names = [str(oci.Reference.parse(name))] if name else []
        async with self._transfer(caller), oci.workspace(self._scratch) as space:
            with space.archive.open("wb") as file:
                await uploads.receive(data, file, MAX_ARCHIVE_BYTES)
            digest = await space.load()
            names = names or [str(oci.Reference.parse(each)) for each in await space.names()]
            return await self._add(caller, space, digest, names, imported=True)

    def is_imported(self, caller: Principal, name: str) -> bool:
        return bool((image := self._find(caller, name)) and image.imported)

    async def template(self, caller: Principal, digest: str) -> Stored:
        """What `TEMPLATE_PREFIX + digest` names: the image booted, with nothing running."""
        image = self._with_digest(caller, digest) or _missing(digest)
        files, name = image.layers[0], TEMPLATE_PREFIX + digest
        order = Order(caller, name, _WARMING_SIZE, Network(), BuildLog())
        before = image.layers[:2]
        warm = await self._shelf.layer(
            ("boot", files, self._engine.boot_version),
            lambda: self._workshop.warm(order, self._shelf.checkpoint(files), None),
            image.layers,
        )
        image.layers[1:] = [warm]
        if image.layers != before and image.id in self._shelf.images:
            await self._shelf.save(image)
        context = Context("root", "/", image.config.env)
        return self._shelf.stored(warm, name, name, BASE_RESOURCES, context)

    def _transfer(self, caller: Principal) -> asyncio.Semaphore:
        return self._transfers.setdefault(caller.team.id, asyncio.Semaphore(_TRANSFERS_AT_ONCE))

    def _of_team(self, caller: Principal) -> list[Image]:
        return [
            image
            for image in self._shelf.images.values()
            if image.team_id == caller.team.id and image.layers[0] in self._shelf.held
        ]

    def _with_digest(self, caller: Principal, digest: str) -> Image | None:
        return next((image for image in self._of_team(caller) if image.digest == digest), None)

    def _find(self, caller: Principal, reference: str) -> Image | None:
        images = self._of_team(caller)
        try:
            name = str(oci.Reference.parse(reference))
        except InvalidError:
            return None
        found = [image for image in images if name in image.names]
        if not found and (prefix := _DIGEST_PREFIX.fullmatch(reference)):
            found = [image for image in images if image.digest.startswith(f"sha256:{prefix[1]}")]
        if len(found) > 1:
            raise ConflictError(f"{reference!r} starts the digests of {len(found)} images")
        return next(iter(found), None)

    async def _add(
        self,
        caller: Principal,
        space: oci.Workspace,
        digest: str,
        names: list[str],
        *,
        imported: bool = False,
        for_build: bool = False,
    ) -> Image:
        shelf = self._shelf
        async with self._turns.setdefault((caller.team.id, digest), asyncio.Lock()):
            if any(i.digest != digest and {*i.names} & {*names} for i in self._of_team(caller)):
                caller.require(Operation.DELETE)
            known = self._with_digest(caller, digest)
            image = known or await self._unpack(caller, space, digest)
            image.only_for_builds = for_build and (not known or known.only_for_builds)
            losers = [i for i in self._of_team(caller) if i is not image and {*i.names} & {*names}]
            image.imported = imported
            image.names = list(dict.fromkeys([*names, *image.names]))
            for loser in losers:
                loser.names = [name for name in loser.names if name not in names]
            nameless = [shelf.images.pop(loser.id) for loser in losers if not loser.names]
            await shelf.save(image, *losers, gone=nameless)
        await shelf.collect()
        return image

    async def _unpack(self, caller: Principal, space: oci.Workspace, digest: str) -> Image:
        tree = await space.unpack()
        limits.check_env(tree.config.env)

        async def copy() -> Held:
            return Held(await self._engine.import_root(tree.root))

        image = Image(
            id=new_id(),
            team_id=caller.team.id,
            digest=digest,
            names=[],
            config=tree.config,
            content_bytes=tree.content_bytes,
            entries=tree.entries,
            created_at=time.time(),
            layers=[],
        )
        await self._shelf.layer(("image", caller.team.id, digest), copy, image.layers)
        self._shelf.images[image.id] = image
        return image


def _require_any_image(caller: Principal) -> None:
    caller.require(Operation.CREATE)
    if caller.policy and caller.policy.allow_profiles:
        raise ForbiddenError("this key is limited to its profiles, so it cannot use images")


def _missing(reference: str) -> NoReturn:
    raise ImageNotFoundError(f"Image {reference[:200]!r} was not found")
