"""A checkpoint's place in the tree of those that share pages, and how long it and its zygote live.

Its memory is in a zygote, in a pages file, or in both. Each is whole by itself, and shares what it
can with the parent's, so any checkpoint can leave the tree without harm to the others.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice

from keiki.engine.container import checksums, cpu, manifest, metrics, pages_file
from keiki.engine.container.checksums import DamagedError
from keiki.engine.container.host import Host
from keiki.engine.container.manifest import Manifest
from keiki.engine.container.pages import Pages, Stored
from keiki.engine.container.regions import Region
from keiki.engine.container.seed import Seed
from keiki.engine.container.threads import both, in_thread, to_completion
from keiki.engine.container.trees import name_of
from keiki.engine.container.volume_holds import FileHold
from keiki.engine.container.zygote import Zygote
from keiki.engine.container.zygote_plan import Content
from keiki.errors import EngineError

_IDLE_SECONDS = 30
_HINTED_ANCESTORS = 32
_MAX_ANCESTORS_LOADED = 4


class ContainerCheckpoint:
    def __init__(
        self,
        host: Host,
        living: set["ContainerCheckpoint"],
        name: str,
        described: Manifest,
        seed: Seed | None = None,
        *,
        stored: bool = False,
    ) -> None:
        self.id = name
        self.manifest = described
        self.folder = host.pool.checkpoints / name
        self.images = self.folder / "images"
        self.stored = stored
        self.zygote: Zygote | None = None
        self.resident_bytes = 0
        self.parent: ContainerCheckpoint | None = None
        self.is_lost = False
        """It only holds the layers of machines whose real origin went with an earlier daemon."""
        self.stand_in: ContainerCheckpoint | None = None
        """Then, a checkpoint of one of them, for the others' to share pages with."""
        self.finding_stand_in = asyncio.Lock()
        self._children: set[ContainerCheckpoint] = set()
        self._host = host
        self._living = living
        self._seed = seed
        self._verified = not stored
        self._verifying = asyncio.Lock()
        self.is_template = False
        self.on_release: Callable[[ContainerCheckpoint], None] = lambda _: None
        self._owned = True
        self._users = 0
        self._loading = asyncio.Lock()
        self._storing = asyncio.Lock()
        self._idle_timer: asyncio.TimerHandle | None = None
        host.layers.hold(described.layers)
        living.add(self)

    @property
    def tree(self) -> str:
        return name_of(self.manifest.layers)

    @property
    def may_have_connections(self) -> bool:
        return bool(self.manifest.memory and self.manifest.memory.locks_network)

    @property
    def has_memory(self) -> bool:
        return self.manifest.memory is not None

    @property
    def memory_bytes(self) -> int:
        memory = self.manifest.memory
        return memory.shared_bytes + memory.plain_bytes if memory else 0

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.manifest.memory.regions if self.manifest.memory else ()

    @property
    def holds(self) -> tuple[FileHold, ...]:
        return self.manifest.memory.holds if self.manifest.memory else ()

    @property
    def exists(self) -> bool:
        return self in self._living

    @property
    def is_loaded(self) -> bool:
        return self.zygote is not None and self.zygote.alive

    @property
    def bytes_of_sole_user(self) -> int:
        """What is freed with its user, if it has only one, as a resumed machine's origin has."""
        alone = self._users == 1 and not (self._owned or self._children)
        return self.resident_bytes if alone else 0

    @property
    def seed(self) -> Seed:
        """Read it on a worker thread."""
        if self._seed is None:
            self._seed = Seed(self.folder / "seed")
        return self._seed

    def origins(self) -> Collection[bytes]:
        """The inodes whose numbers its machines show. Call it on a worker thread."""
        try:
            return self.seed.origins
        except OSError:  # lost, damaged, or deleted just now
            return ()

    def set_parent(self, parent: "ContainerCheckpoint | None") -> None:
        if self.parent:
            self.parent._children.remove(self)
        self.parent = parent
        if parent:
            parent._children.add(self)

    # Lifetime

    def release(self) -> None:
        self._owned = False
        self.on_release(self)
        self._review()

    def use(self) -> None:
        """Keep it, and its zygote once loaded, until `end_use`."""
        self._users += 1

    def end_use(self) -> None:
        self._users -= 1
        self._review()

    @contextmanager
    def used(self) -> Iterator[None]:
        self.use()
        try:
            yield
        finally:
            self.end_use()

    def evict(self) -> None:
        """Free the zygote now, if it is only a cache that nothing relies on."""
        if self.zygote and not self._needs_zygote():
            self.close()
            if self.parent:
                self.parent._review()

    def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.zygote:
            self.zygote.close()
        self.zygote = self._idle_timer = None
        self.resident_bytes = 0

    def _needs_zygote(self) -> bool:
        if self._users or not self.stored or any(not child.stored for child in self._children):
            return True
        # Through it, a child that is loaded later shares memory with those that are loaded now.
        return len(self._children) > 1 and any(child.zygote for child in self._children)

    def _review(self) -> None:
        if not self.exists:
            return
        if not (self._owned or self._users or len(self._children) > 1):
            self._delete()
        elif not self._owned:
            self.evict()
        elif self.zygote and not self._needs_zygote():
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.evict)

    def _delete(self) -> None:
        parent = self.parent
        for child in list(self._children):
            child.set_parent(parent)
            if child.zygote and child.manifest.memory:
                held = child.resident_bytes + self.resident_bytes
                child.resident_bytes = min(held, child.manifest.memory.shared_bytes)
        self.set_parent(None)
        self.close()
        self._living.remove(self)
        self._host.pool.discard(self.folder)
        self._host.layers.drop(self.manifest.layers)
        self._host.layers.pins.review()
        if parent:
            parent._review()

    def _ancestors(self) -> Iterator["ContainerCheckpoint"]:
        ancestor = self.parent
        while ancestor:
            yield ancestor
            ancestor = ancestor.parent

    # Loading and storing

    async def verify(self) -> None:
        with self.used():
            await to_completion(self.load())

    async def _verify_files(self) -> None:
        """Once, for what an earlier daemon stored. Memory is checked each time that it is read."""
        layers = self._host.layers
        async with self._verifying:
            if self._verified:
                return
            if not self.manifest.layers:
                raise DamagedError("its manifest is missing or does not match its checksum")
            cpu.require(self.manifest.cpu)
            await in_thread(checksums.check_tree, self.folder / "seed", "open files")
            if self.has_memory:
                await in_thread(checksums.check_tree, self.images, "process images")
            for layer in set(self.manifest.layers) - layers.trusted:
                is_root = layer == self.manifest.layers[-1]
                check = checksums.check_root if is_root else checksums.check_tree
                await in_thread(check, layers.files(layer), "files")
                layers.trusted.add(layer)
            self._verified = True

    async def load(self, ancestors: int = _MAX_ANCESTORS_LOADED) -> Zygote:
        """Its zygote, for a caller that is using it."""
        await self._verify_files()
        if not self.regions:
            return await self._host.empty_zygote()
        async with self._loading:
            if self.zygote and self.zygote.alive:
                return self.zygote
            if not self.stored:
                raise EngineError("The process that held the only copy of the memory has died")
            self.close()
            branch = next((a for a in self._ancestors() if a.zygote or len(a._children) > 1), None)
            if branch and branch.stored and (branch.zygote or ancestors):
                # Damage to an ancestor need not be in the pages that this one shares with it.
                with branch.used(), suppress(DamagedError):
                    return await self._load_over(await branch.load(ancestors - 1), branch._stored())
            return await self._load_over(await self._host.empty_zygote(), None)

    async def _load_over(self, forked: Zygote, its_pages: Stored | None) -> Zygote:
        with metrics.PHASE_SECONDS.labels("load").time():
            try:
                self.zygote, self.resident_bytes = await pages_file.load(
                    self._stored(), forked, its_pages, self._host.headroom
                )
            except FileNotFoundError as error:
                if str(error.filename).startswith("/proc"):
                    raise EngineError("The process that held the memory has died") from error
                raise DamagedError("a file of its memory is missing") from error
        return self.zygote

    async def store(self, in_guest: Sequence[Content] = ()) -> None:
        """`in_guest` is where its regions are if it has no zygote. That guest must be frozen."""
        await to_completion(self._store_with_ancestors(in_guest))

    async def _store_with_ancestors(self, in_guest: Sequence[Content]) -> None:
        """Ancestors go first, so that what they share with their other children is written once."""
        while not self.stored:
            oldest = self
            while oldest.parent and not oldest.parent.stored and oldest.parent.is_loaded:
                oldest = oldest.parent
            await oldest._store(in_guest if oldest is self else ())

    async def _store(self, in_guest: Sequence[Content]) -> None:
        parent = self.parent if self.parent and self.parent.stored else None
        with self.used(), (parent or self).used(), metrics.PHASE_SECONDS.labels("store").time():
            async with self._storing:
                if self.stored:
                    return
                zygote = None if in_guest else await self.load()
                hints = tuple(a.id for a in islice(self._ancestors(), _HINTED_ANCESTORS))
                needs = cpu.features() if self.has_memory else ()
                described = replace(self.manifest, ancestors=hints, cpu=needs)
                await self._write(zygote or in_guest, parent, described)
                self.stored = True

    async def _write(
        self,
        source: Zygote | Sequence[Content],
        parent: "ContainerCheckpoint | None",
        described: Manifest,
    ) -> None:
        stored, most_dirty = self._stored(), self._host.headroom.read().available // 4
        parents_zygote = parent.zygote if parent and parent.is_loaded else None

        def write_pages() -> None:
            if not self.regions:
                return
            base = None
            if parent and parents_zygote:
                base = Pages.in_zygote(parent._stored(), parents_zygote)
            if isinstance(source, Zygote):
                own = Pages.in_zygote(stored, source)
            else:
                own = Pages(stored, "guest", source)
                with suppress(FileNotFoundError):  # a damaged parent costs only space
                    base = base or (Pages.in_file(parent._stored()) if parent else None)
            with own, base or nullcontext():
                pages_file.write(own, base, self._host.pool.require_room, most_dirty)

        def seal() -> None:
            images = [self.images] if self.has_memory else []
            layers = map(self._host.layers.files, described.layers[:-1])
            for tree in self.folder / "seed", *images, *layers:
                checksums.seal_tree(tree)
            checksums.seal_root(self._host.layers.files(described.layers[-1]))

        try:
            await both(in_thread(write_pages), in_thread(seal))
            await in_thread(manifest.write, self.folder, described)
        except OSError as error:
            stored.file.unlink(missing_ok=True)
            raise self._host.pool.explain(error, "store the snapshot") from error

    def _stored(self) -> Stored:
        return Stored(self.regions, self.folder / "pages")
