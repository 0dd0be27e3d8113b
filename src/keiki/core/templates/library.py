"""The entrance to templates and images: runs builds, and finds what a create names."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keiki.core.errors import TeamLimitError, TemplateNotFoundError
from keiki.core.held import Held
from keiki.core.policy import Operation, Principal
from keiki.core.records import BASE, DEFAULT_TAG, Network
from keiki.core.snapshots import Snapshots, Stored
from keiki.core.startup import BASE_RESOURCES
from keiki.core.templates import interpreter, plan
from keiki.core.templates.build_log import BuildLog
from keiki.core.templates.builder import Builder, FindUpload
from keiki.core.templates.catalog import Catalog
from keiki.core.templates.images import TEMPLATE_PREFIX, Images, Pull
from keiki.core.templates.records import Build, Failure, LogEntry, Recipe, Stage, Template
from keiki.core.templates.shelf import Shelf
from keiki.core.templates.uploads import Uploads
from keiki.core.templates.workshop import Order, Workshop
from keiki.engine.interface import Engine, Resources
from keiki.errors import CapacityError, ConflictError, HostError, InvalidError, KeikiError
from keiki.images import oci

logger = logging.getLogger(__name__)

BUILD_SECONDS = 2 * 3600
MAX_BUILDS_AT_ONCE = 20
FIRST_USE_SECONDS = 45
"""How long a create waits for the interpreter's build. E2B's clients give up after 60 s."""

_BASE_IMAGE = "docker.io/e2bdev/base:latest"
"""What E2B's SDKs build from by default. `base` stands in for it."""
_NO_SIZE = Resources(cpus=0, memory_mib=0, disk_mib=0)


@dataclass(frozen=True)
class _Job:
    template: Template
    build: Build
    log: BuildLog
    task: asyncio.Task[None]


class Library:
    def __init__(
        self,
        engine: Engine,
        shelf: Shelf,
        snapshots: Snapshots,
        workshop: Workshop,
        data_dir: Path,
        dial: oci.Dial,
    ) -> None:
        self._engine = engine
        self._shelf = shelf
        self._snapshots = snapshots
        self._workshop = workshop
        self._scratch = data_dir / "templates/scratch"
        self.catalog = Catalog(shelf, snapshots)
        self.images = Images(engine, shelf, workshop, self._scratch, dial)
        self.uploads = Uploads(data_dir / "templates/uploads")
        self._jobs: dict[str, _Job] = {}
        self._interpreter: _Job | None = None
        self._preparing = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving stops every build."""
        if self._scratch.exists():
            await oci.remove_tree(self._scratch)
        await self._collect()
        try:
            yield
        finally:
            await _stop(list(self._jobs.values()))

    async def find(self, caller: Principal, reference: str) -> Stored | None:
        """What a sandbox of that template starts from. Take a share of it before any wait."""
        if reference.startswith(TEMPLATE_PREFIX):
            return await self.images.template(caller, reference.removeprefix(TEMPLATE_PREFIX))
        if not (found := await self._find_build(caller, reference, FIRST_USE_SECONDS)):
            return None
        template, build = found
        assert build.warm and build.stage
        template.spawn_count += 1
        template.last_spawned_at = time.time()
        context = build.stage.context
        return self._shelf.stored(build.warm, template.id, template.alias, build.resources, context)

    async def build_interpreter(self, caller: Principal) -> None:
        """Ahead of its first use, however long it takes."""
        await self._find_build(caller, interpreter.NAME, None)

    def held_for(self, team_id: str) -> set[Held]:
        """The warm snapshots of the team's templates, whose memory counts as the team's."""
        shelf = self._shelf
        own = (template for template in shelf.templates.values() if template.team_id == team_id)
        layers = (build.warm for template in own for build in shelf.kept_builds(template))
        return {shelf.held[layer] for layer in layers if layer and layer in shelf.held}

    def start_build(self, caller: Principal, reference: str, build_id: str, recipe: Recipe) -> None:
        """It runs on after the return."""
        operations = (Operation.CREATE, Operation.EXEC, Operation.SNAPSHOT)
        template = self.catalog.get(caller, reference, *operations)
        build = self.catalog.build(template, build_id)
        recipe = plan.checked_recipe(recipe)
        if recipe.from_image and str(oci.Reference.parse(recipe.from_image)) == _BASE_IMAGE:
            recipe = replace(recipe, from_image=None, from_template=BASE)
        network = caller.settle_network(Network(full_egress=None))
        caller.require_sandbox(template.alias, build.resources, network)
        if template.tags.keys() & build.tags:
            caller.require(Operation.DELETE)
        if build.status != "waiting":
            raise ConflictError(f"Build {build.id} has already been started")
        running = sum(job.template.team_id == caller.team.id for job in self._jobs.values())
        if running >= MAX_BUILDS_AT_ONCE:
            raise TeamLimitError(f"The team has reached its limit of {running} builds at once")

        async def find_upload(files_hash: str) -> Path:
            if not self.uploads.renew(template.team_id, files_hash):
                raise InvalidError(f"The files with the hash {files_hash} were not uploaded")
            return self.uploads.path(template.team_id, files_hash)

        build.uploads = [
            step.files_hash for step in recipe.steps if step.kind == "COPY" and step.files_hash
        ]
        self._begin(caller, template, build, recipe, network, find_upload)

    async def log(self, build: Build) -> list[LogEntry]:
        """Read the build's status before this, so that a finished one's log is whole."""
        if job := self._jobs.get(build.id):
            return job.log.entries
        return await self._shelf.read_log(build.id)

    async def delete(self, caller: Principal, reference: str) -> None:
        """With every tag and build. Its sandboxes go on."""
        template = self.catalog.get(caller, reference, Operation.DELETE)
        if reference.partition(":")[2].strip().lower() not in ("", DEFAULT_TAG):
            raise InvalidError("Give the template's name without a tag, or remove only the tag")
        jobs = [job for job in self._jobs.values() if job.template is template]
        for job in jobs:
            job.task.cancel()
        await self.catalog.delete(template)
        await asyncio.gather(*(job.task for job in jobs), return_exceptions=True)
        await self._collect()

    async def _find_build(
        self, caller: Principal, reference: str, patience: float | None
    ) -> tuple[Template, Build] | None:
        if template := self.catalog.find(caller.team, reference):
            return template, self.catalog.tagged(template, reference)
        if not interpreter.is_named_by(reference):
            return None
        caller.require_sandbox(interpreter.NAME, _NO_SIZE, Network())
        job = await self._interpreter_job(caller)
        if not job.task.done():
            await asyncio.wait([job.task], timeout=patience)
        if job.build.failure:
            raise HostError(f"Cannot build {interpreter.NAME}: {job.build.failure.message}")
        if job.build.status != "ready":
            doing = job.log.entries[-1].message if job.log.entries else "starting"
            raise CapacityError(
                f"{interpreter.NAME} is being built for its first use. Now at: {doing}",
                hint="Try again in a minute. `keiki setup --code-interpreter` builds it ahead.",
            )
        return job.template, job.build

    async def _interpreter_job(self, caller: Principal) -> _Job:
        """Each start of the server builds it once, from the cache unless something has changed."""
        async with self._preparing:
            if self._interpreter is None or self._interpreter.build.failure:
                name, log = interpreter.NAME, BuildLog()
                template = self._shelf.templates.get(name) or self.catalog.add(name, None, name)
                build = await self.catalog.add_build(template, [DEFAULT_TAG], BASE_RESOURCES)
                # It is everyone's, so the limits of whoever asks first must not shape it.
                team = replace(caller.team, max_sandboxes=0, max_memory_mib=0)
                caller = replace(caller, team=team, policy=None)
                recipe, find_upload = interpreter.recipe(log)
                self._interpreter = self._begin(
                    caller, template, build, recipe, Network(), find_upload, log
                )
            return self._interpreter

    def _begin(
        self,
        caller: Principal,
        template: Template,
        build: Build,
        recipe: Recipe,
        network: Network,
        find_upload: FindUpload,
        log: BuildLog | None = None,
    ) -> _Job:
        build.status = "building"
        order = Order(caller, template.id, build.resources, network, log or BuildLog())
        task = asyncio.create_task(self._run(template, build, order, recipe, find_upload))
        self._jobs[build.id] = job = _Job(template, build, order.log, task)
        task.add_done_callback(lambda _: self._jobs.pop(build.id))
        return job

    async def _run(
        self,
        template: Template,
        build: Build,
        order: Order,
        recipe: Recipe,
        find_upload: FindUpload,
    ) -> None:
        log, began = order.log, time.monotonic()
        builder = Builder(self._shelf, self._workshop, template.team_id, build, order, recipe)
        failure: str | None = "The server stopped during the build"
        try:
            await self._shelf.save(build)
            async with asyncio.timeout(BUILD_SECONDS):
                stage = await self._first_stage(builder, order, recipe)
                await builder.finish(stage, find_upload, self._engine.boot_version)
            failure = None
            log.say(f"Built {template.name} in {time.monotonic() - began:.1f} s")
        except KeikiError as error:
            failure = f"{error.message} ({error.hint})" if error.hint else error.message
        except TimeoutError:
            failure = f"The build took longer than the limit of {BUILD_SECONDS // 60} minutes"
        except Exception:
            logger.exception("A build of %s failed", template.name)
            failure = "Internal error; the server's log has the details"
        finally:
            if self._shelf.templates.get(template.id) is template:
                await self._conclude(template, build, log, failure)

    async def _first_stage(self, builder: Builder, order: Order, recipe: Recipe) -> Stage:
        caller = order.caller
        if recipe.from_image:
            order.log.say(f"FROM {recipe.from_image}")
            again = recipe.force and not self.images.is_imported(caller, recipe.from_image)
            when: Pull = "always" if again else "missing"
            image = await self.images.pull(
                caller, recipe.from_image, recipe.credentials, when, for_build=True
            )
            return await builder.from_image(image)
        name = recipe.from_template or BASE
        order.log.say(f"FROM TEMPLATE {name}")
        if stored := self._snapshots.template(name) or self._snapshots.find(caller.team, name):
            caller.require_sandbox(stored.snapshot.root_template, _NO_SIZE, Network())
            return await builder.from_snapshot(stored)
        if not (found := await self._find_build(caller, name, None)):
            raise TemplateNotFoundError(f"Template {name[:300]!r} was not found")
        template, build = found
        caller.require_sandbox(template.alias, _NO_SIZE, Network())
        assert build.stage
        return builder.from_build(build.stage)

    async def _conclude(
        self, template: Template, build: Build, log: BuildLog, failure: str | None
    ) -> None:
        """Clients learn that it is ready only once that would survive a crash."""
        done = replace(build, status="ready", finished_at=time.time())
        tagged = replace(template, tags=dict(template.tags))
        if failure is None:
            self.catalog.tag_finished(tagged, build)
            try:
                await self._shelf.save(tagged, done, logs={build.id: log.entries})
            except HostError as error:
                failure = error.message
        if self._shelf.templates.get(template.id) is not template:
            return
        build.finished_at = done.finished_at
        if failure is None:
            build.status = "ready"
            self.catalog.tag_finished(template, build)
        else:
            log.say(failure.partition("\n")[0].rstrip(":"), "error")
            build.status, build.failure = "error", Failure(failure, log.step)
        with suppress(HostError):
            # Again, in case the tags changed during the first write.
            await self._shelf.save(
                template, build, logs={build.id: log.entries} if failure else None
            )
        await self._collect()

    async def _collect(self) -> None:
        await self.images.forget_unused()
        await self._shelf.collect()
        self.uploads.collect(
            {
                self.uploads.path(template.team_id, files_hash)
                for template in self._shelf.templates.values()
                for build in self._shelf.kept_builds(template)
                for files_hash in build.uploads
            }
        )


async def _stop(jobs: list[_Job]) -> None:
    for job in jobs:
        job.task.cancel()
    await asyncio.gather(*(job.task for job in jobs), return_exceptions=True)
