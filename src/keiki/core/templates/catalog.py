"""Templates' names, builds and tags. Every method checks the caller's team and policy itself."""

import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from keiki.core import limits
from keiki.core.errors import TemplateNotFoundError
from keiki.core.ids import new_id
from keiki.core.paging import page_of
from keiki.core.policy import Operation, Principal, Team
from keiki.core.records import DEFAULT_TAG, Page
from keiki.core.snapshots import Snapshots, split_reference
from keiki.core.startup import BASE_RESOURCES
from keiki.core.templates.records import Build, Status, Tag, Template
from keiki.core.templates.shelf import Shelf
from keiki.engine.interface import Resources
from keiki.errors import ConflictError, InvalidError, NotFoundError

MAX_TEMPLATES = 10_000
MAX_TAGS = 1000
KEPT_BUILDS = 100
"""For each template, besides those with a tag."""


class Catalog:
    def __init__(self, shelf: Shelf, snapshots: Snapshots) -> None:
        self._shelf = shelf
        self._snapshots = snapshots
        self._by_name = {(each.team_id, each.name): each for each in shelf.templates.values()}

    def find(self, team: Team, reference: str) -> Template | None:
        """The team's own template with that ID or name. Any tag is ignored."""
        name, _ = split_reference(team, reference)
        template = self._shelf.templates.get(name.removeprefix(f"{team.name}/"))
        template = template or self._by_name.get((team.id, name))
        return template if template and template.team_id == team.id else None

    def get(self, caller: Principal, reference: str, *operations: Operation) -> Template:
        caller.require(*operations)
        if template := self.find(caller.team, reference):
            return template
        raise TemplateNotFoundError(f"Template {reference[:300]!r} was not found")

    def page(self, caller: Principal, limit: int | None, token: str | None) -> Page[Template]:
        caller.require(Operation.READ)
        own = (each for each in self._shelf.templates.values() if each.team_id == caller.team.id)
        return page_of(own, _position, newest_first=True, limit=limit, token=token)

    # Builds

    def builds(self, template: Template) -> list[Build]:
        """Oldest first."""
        return list(self._shelf.builds[template.id].values())

    def page_of_builds(
        self,
        template: Template,
        statuses: Collection[Status],
        tags: Collection[str],
        limit: int | None,
        token: str | None,
    ) -> Page[Build]:
        tagged = {tag.build_id for name in tags if (tag := template.tags.get(name.lower()))}
        builds = (
            build
            for build in self.builds(template)
            if (not statuses or build.status in statuses) and (not tags or build.id in tagged)
        )
        return page_of(builds, _position, newest_first=True, limit=limit, token=token)

    def build(self, template: Template, build_id: str) -> Build:
        if build := self._shelf.builds[template.id].get(build_id.lower()):
            return build
        raise NotFoundError(f"Template {template.name!r} has no build {build_id[:100]!r}")

    def tagged(self, template: Template, reference: str) -> Build:
        """The build that the tag in `reference` names. A build's ID serves as a tag."""
        name = reference.strip().lower().partition(":")[2] or DEFAULT_TAG
        tag = template.tags.get(name)
        build = self._shelf.builds[template.id].get(tag.build_id if tag else name)
        if build and build.status == "ready" and build.warm in self._shelf.held:
            return build
        raise TemplateNotFoundError(
            f"Template {template.name!r} has no finished build tagged {name[:200]!r}"
        )

    async def request_build(
        self, caller: Principal, reference: str, tags: Sequence[str], size: Resources
    ) -> tuple[Template, Build]:
        """A build that waits for its recipe. The template is made if it is new."""
        caller.require(Operation.CREATE, Operation.EXEC, Operation.SNAPSHOT)
        team = caller.team
        name, tag = self._snapshots.checked_name(team, reference)
        if self._snapshots.matching(team, name):
            raise ConflictError(f"{name!r} already names a snapshot")
        tags = self._checked_tags(team, [*([tag] if ":" in reference else []), *tags] or [tag])
        template = self.find(team, name)
        if template:
            self._check_retagging(caller, template, tags)
        else:
            count = sum(owner == team.id for owner, _ in self._by_name) + 1
            limits.check_range("a team's number of templates", count, 0, MAX_TEMPLATES)
            template = self.add(new_id(), team.id, name)
        return template, await self.add_build(template, tags, size)

    def add(self, template_id: str, team_id: str | None, name: str) -> Template:
        template = Template(template_id, team_id, name, time.time())
        self._shelf.templates[template.id] = self._by_name[team_id, name] = template
        self._shelf.builds[template.id] = {}
        return template

    async def add_build(self, template: Template, tags: list[str], size: Resources) -> Build:
        builds = self._shelf.builds[template.id]
        kept = {build.id for build in self._shelf.kept_builds(template)}
        old = [builds.pop(each) for each in [b for b in builds if b not in kept][:-KEPT_BUILDS]]
        build = Build(str(uuid.uuid4()), template.id, tags, size, time.time())
        builds[build.id] = build
        template.build_count += 1
        await self._shelf.save(template, build, gone=old)
        return build

    def tag_finished(self, template: Template, build: Build) -> None:
        """A slow build does not take a tag from one that was requested after it."""
        builds = self._shelf.builds[template.id]
        for name in build.tags:
            tag = template.tags.get(name)
            if not tag or builds[tag.build_id].created_at <= build.created_at:
                template.tags[name] = Tag(build.id, time.time())

    # Tags

    async def assign_tags(
        self, caller: Principal, target: str, tags: Sequence[str]
    ) -> tuple[Build, list[str]]:
        template = self.get(caller, target, Operation.SNAPSHOT)
        build = self.tagged(template, target)
        tags = self._checked_tags(caller.team, tags)
        self._check_retagging(caller, template, tags)
        await self._set_tags(
            template, template.tags | dict.fromkeys(tags, Tag(build.id, time.time()))
        )
        return build, tags

    async def remove_tags(self, caller: Principal, reference: str, tags: Sequence[str]) -> None:
        template = self.get(caller, reference, Operation.DELETE)
        if ":" in reference:
            raise InvalidError("Give the template's name without a tag")
        doomed = set(self._checked_tags(caller.team, tags))
        if DEFAULT_TAG in doomed:
            raise InvalidError(f"The tag {DEFAULT_TAG!r} cannot be removed")
        await self._set_tags(template, {k: v for k, v in template.tags.items() if k not in doomed})

    async def delete(self, template: Template) -> None:
        builds = self._shelf.builds.pop(template.id).values()
        del self._shelf.templates[template.id], self._by_name[template.team_id, template.name]
        await self._shelf.save(gone=[template, *builds])

    async def _set_tags(self, template: Template, tags: dict[str, Tag]) -> None:
        template.tags = tags
        await self._shelf.save(template)
        await self._shelf.collect()

    def _checked_tags(self, team: Team, tags: Iterable[str]) -> list[str]:
        checked = {self._snapshots.checked_name(team, f"-:{tag}")[1]: None for tag in tags}
        limits.check_range("the number of tags", len(checked), 1, MAX_TAGS)
        return list(checked)

    def _check_retagging(self, caller: Principal, template: Template, tags: list[str]) -> None:
        limits.check_range("a template's number of tags", len({*template.tags, *tags}), 0, MAX_TAGS)
        if template.tags.keys() & tags:
            caller.require(Operation.DELETE)


def build_size(
    caller: Principal, cpus: int | None, memory_mib: int | None, min_disk_mib: int
) -> Resources:
    """That of `base`, within the key's limits, where nothing else is asked."""
    limits.check_range("the number of CPUs", cpus, 1, limits.MAX_CPUS)
    limits.check_range("memory in MiB", memory_mib, limits.MIN_MEMORY_MIB, limits.MAX_MEMORY_MIB)
    limits.check_range("disk in MiB", min_disk_mib, 0, limits.MAX_DISK_MIB)
    size, policy = BASE_RESOURCES, caller.policy
    return replace(
        size,
        cpus=cpus or min(size.cpus, (policy and policy.max_vcpus) or size.cpus),
        memory_mib=memory_mib
        or min(size.memory_mib, (policy and policy.max_memory_mib) or size.memory_mib),
        disk_mib=max(size.disk_mib, min_disk_mib),
    )


def _position(record: Template | Build) -> tuple[float, str]:
    return record.created_at, record.id
