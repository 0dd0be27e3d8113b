"""Templates, builds and their logs as the platform API shows them."""

from datetime import datetime
from typing import NotRequired

from typing_extensions import TypedDict

from keiki.api.e2b.wire import ENVD_VERSION, moment
from keiki.core import templates
from keiki.core.records import DEFAULT_TAG
from keiki.core.templates import Level, Status

_NO_BUILD = "00000000-0000-0000-0000-000000000000"


class _Sized(TypedDict):
    buildID: str
    cpuCount: int
    memoryMB: int
    diskSizeMB: int
    envdVersion: str


class TemplateBuild(_Sized):
    status: Status
    createdAt: datetime
    updatedAt: datetime
    finishedAt: NotRequired[datetime]
    tags: list[str]


class Template(_Sized):
    templateID: str
    public: bool
    isDefault: bool
    aliases: list[str]
    names: list[str]
    createdAt: datetime
    updatedAt: datetime
    createdBy: None
    lastSpawnedAt: datetime | None
    spawnCount: int
    buildCount: int
    buildStatus: Status
    defaultBuild: NotRequired[TemplateBuild]


class TemplateWithBuilds(Template):
    builds: list[TemplateBuild]


class BuildLogEntry(TypedDict):
    timestamp: datetime
    level: Level
    step: str
    message: str


def _sized(build: templates.Build) -> _Sized:
    return {
        "buildID": build.id,
        "cpuCount": build.resources.cpus,
        "memoryMB": build.resources.memory_mib,
        "diskSizeMB": build.resources.disk_mib,
        "envdVersion": ENVD_VERSION,
    }


def build_view(template: templates.Template, build: templates.Build) -> TemplateBuild:
    view: TemplateBuild = {
        **_sized(build),  # type: ignore[typeddict-item]
        "status": build.status,
        "createdAt": moment(build.created_at),
        "updatedAt": moment(build.finished_at or build.created_at),
        "tags": [name for name, tag in template.tags.items() if tag.build_id == build.id],
    }
    if build.finished_at:
        view["finishedAt"] = moment(build.finished_at)
    return view


def template_view(template: templates.Template, builds: list[templates.Build]) -> Template:
    """`builds` are oldest first, and there is at least one."""
    tag, latest = template.tags.get(DEFAULT_TAG), builds[-1]
    default = next((build for build in builds if tag and build.id == tag.build_id), None)
    view: Template = {
        **_sized(default or latest),  # type: ignore[typeddict-item]
        "buildID": default.id if default else _NO_BUILD,
        "templateID": template.id,
        "public": False,
        "isDefault": False,
        "aliases": [template.alias],
        "names": [template.name],
        "createdAt": moment(template.created_at),
        "updatedAt": moment(latest.finished_at or latest.created_at),
        "createdBy": None,
        "lastSpawnedAt": moment(template.last_spawned_at) if template.last_spawned_at else None,
        "spawnCount": template.spawn_count,
        "buildCount": template.build_count,
        "buildStatus": latest.status,
    }
    if default:
        view["defaultBuild"] = build_view(template, default)
    return view


def log_view(entry: templates.LogEntry) -> BuildLogEntry:
    return {
        "timestamp": moment(entry.time),
        "level": entry.level,
        "step": entry.step,
        "message": entry.message,
    }
