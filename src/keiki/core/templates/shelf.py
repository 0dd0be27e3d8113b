"""Templates, builds, images and layers, in memory and in the database."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from keiki.core.errors import TemplateNotFoundError
from keiki.core.held import Held
from keiki.core.records import DEFAULT_TAG, Network, Snapshot
from keiki.core.snapshots import Stored
from keiki.core.templates.records import Build, Context, Failure, Image, Layer, LogEntry, Template
from keiki.engine.interface import Resources
from keiki.errors import HostError
from keiki.store.templates import Change, TemplateTable

T = TypeVar("T")
Record = Template | Build | Image | Layer
logger = logging.getLogger(__name__)

_KINDS: dict[type, str] = {Template: "template", Build: "build", Image: "image", Layer: "layer"}
_JSON: dict[str, TypeAdapter[Any]] = {kind: TypeAdapter(cls) for cls, kind in _KINDS.items()}
_LOG = "log"
_LOG_JSON = TypeAdapter(list[LogEntry])


class Shelf:
    """A layer stays while an image, a tagged or running build, or a template's last one has it."""

    def __init__(self, table: TemplateTable) -> None:
        self._table = table
        self._thread = ThreadPoolExecutor(1, "keiki-templates")
        stored: dict[str, dict[str, Any]] = {kind: {} for kind in _JSON}
        for kind, record_id, text in table.load(list(_JSON)):
            stored[kind][record_id] = _JSON[kind].validate_json(text)
        self.templates: dict[str, Template] = stored["template"]
        self.images: dict[str, Image] = stored["image"]
        self.layers: dict[str, Layer] = stored["layer"]
        self.builds: dict[str, dict[str, Build]] = {each: {} for each in self.templates}
        """By template, oldest first."""
        for build in sorted(stored["build"].values(), key=lambda build: build.created_at):
            self.builds.get(build.template_id, {})[build.id] = build
            if build.status == "building":
                build.status, build.finished_at = "error", time.time()
                build.failure = Failure("The server stopped during the build")
        self.held: dict[str, Held] = {}
        """Each layer's checkpoint."""
        self._by_key: dict[str, str] = {}
        self._making: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def restock(self, held: Mapping[str, Held]) -> None:
        """Take the checkpoints that the engine still has."""
        self.held = dict(held)
        for layer in sorted(self.layers.values(), key=lambda layer: layer.created_at):
            if layer.id in held:
                self._by_key[layer.key] = layer.id

    def close(self) -> None:
        self._thread.shutdown()

    async def layer(
        self,
        inputs: object,
        make: Callable[[], Awaitable[Held]],
        used: list[str],
        *,
        force: bool = False,
    ) -> str:
        """The layer made from `inputs`, which `make` gives if there is none. It joins `used`."""
        text = json.dumps(to_jsonable_python(inputs), sort_keys=True)
        key = hashlib.sha256(text.encode()).hexdigest()
        async with self._making.setdefault(key, asyncio.Lock()):
            if not force and (known := self._by_key.get(key)):
                used.append(known)
                return known
            with (held := await make()) as checkpoint:
                await checkpoint.store()
                layer = Layer(checkpoint.id, key, time.time())
                await self.save(layer)
                used.append(layer.id)
                self.layers[layer.id], self.held[layer.id] = layer, held.share()
                self._by_key[key] = layer.id
                return layer.id

    def checkpoint(self, layer: str) -> Held:
        if layer not in self.held:
            raise TemplateNotFoundError("The template or image has been deleted")
        return self.held[layer]

    def stored(
        self, layer: str, template_id: str, name: str, resources: Resources, context: Context
    ) -> Stored:
        """A warm layer, as what a sandbox is created from."""
        held = self.checkpoint(layer)
        snapshot = Snapshot(
            id=template_id,
            team_id=None,
            source_id="",
            root_template=name,
            generation=0,
            name=name,
            tag=DEFAULT_TAG,
            created_at=self.layers[layer].created_at,
            resources=resources,
            has_memory=True,
            env=context.env,
            network=Network(),
            user=context.user,
            workdir=context.workdir,
        )
        return Stored(snapshot, held)

    def kept_builds(self, template: Template) -> list[Build]:
        builds = self.builds[template.id].values()
        wanted = {tag.build_id for tag in template.tags.values()}
        wanted.update([build.id for build in builds if build.finished_at and build.layers][-1:])
        return [build for build in builds if build.id in wanted or build.status == "building"]

    async def collect(self) -> None:
        """Free the layers that nothing keeps."""
        keepers = (b.layers for each in self.templates.values() for b in self.kept_builds(each))
        images = (image.layers for image in self.images.values())
        doomed = set(self.layers).difference(*keepers, *images)
        layers = [self.layers.pop(each) for each in doomed]
        for layer in layers:
            if self._by_key.get(layer.key) == layer.id:
                del self._by_key[layer.key]
        freed = [self.held.pop(each) for each in doomed if each in self.held]
        try:
            await self.save(gone=layers)
        except HostError as error:  # A row without its checkpoint is harmless.
            logger.warning("%s", error)
        finally:
            for held in freed:
                held.drop()

    async def save(
        self,
        *records: Record,
        gone: Iterable[Record] = (),
        logs: Mapping[str, list[LogEntry]] | None = None,
    ) -> None:
        """One durable transaction, of the records as they are now. `logs` is by build."""
        changes: list[Change] = []
        for record in records:
            kind = _KINDS[type(record)]
            changes.append((kind, record.id, _JSON[kind].dump_json(record).decode()))
        for build_id, entries in (logs or {}).items():
            changes.append((_LOG, build_id, _LOG_JSON.dump_json(entries).decode()))
        for record in gone:
            changes += [(_KINDS[type(record)], record.id, None), (_LOG, record.id, None)]
        if changes:
            await self._in_thread(lambda: self._table.apply(changes))

    async def read_log(self, build_id: str) -> list[LogEntry]:
        return await self._in_thread(
            lambda: _LOG_JSON.validate_json(self._table.read(_LOG, build_id) or "[]")
        )

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(call)))
