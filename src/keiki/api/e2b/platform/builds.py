"""A build's four calls: request it, upload its files, start it, and follow its log."""

from typing import Annotated, Literal, NotRequired, get_args

from aiohttp import web
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from keiki.api.common import CORE, Access, Call, RouteTable, StatusError, body_chunks
from keiki.api.e2b.platform.requests import Input, PageSize, Sized, UnixTime
from keiki.api.e2b.platform.template_views import BuildLogEntry, log_view
from keiki.core import Operation
from keiki.core.templates import Credentials, Level, LogEntry, Recipe, Status, Step, build_size
from keiki.errors import InvalidError

routes = RouteTable()

_BUILD = "/templates/{templateID}/builds/{buildID}"
_LEVELS = get_args(Level)

Name = Annotated[str, Field(max_length=512)]


class NewBuild(Sized):
    name: Name | None = None
    alias: Name | None = None
    tags: list[Name] | None = None
    min_free_disk_mb: int | None = None


class RequestedBuild(TypedDict):
    templateID: str
    buildID: str
    public: bool
    names: list[str]
    aliases: list[str]
    tags: list[str]


class FileUpload(TypedDict):
    present: bool
    url: str


class BuildStep(Input):
    type: str
    args: list[str] | None = None
    files_hash: str | None = None
    force: bool | None = None


class RegistryLogin(Input):
    type: Literal["registry", "gcp", "aws"]
    username: str = ""
    password: str = ""
    service_account_json: str = ""

    def credentials(self) -> Credentials:
        if self.type == "aws":
            raise StatusError(
                501,
                "AWS keys are not supported by this server. Give the username AWS, "
                "and the output of `aws ecr get-login-password` as the password",
            )
        if self.type == "gcp":
            return Credentials("_json_key", self.service_account_json)
        return Credentials(self.username, self.password)


class BuildStart(Input):
    from_image: str | None = None
    from_template: Name | None = None
    from_image_registry: RegistryLogin | None = None
    force: bool | None = None
    steps: list[BuildStep] | None = None
    start_cmd: str | None = None
    ready_cmd: str | None = None


class StatusQuery(Input):
    logs_offset: int = Field(0, ge=0)
    limit: PageSize = 1000
    level: Level = "debug"


class LogQuery(BaseModel):
    cursor: UnixTime | None = Field(None, description="Milliseconds since the Unix epoch.")
    limit: PageSize = 100
    direction: Literal["forward", "backward"] = "forward"
    level: Level = "debug"


class FailureReason(TypedDict):
    message: str
    step: NotRequired[str]


class BuildStatus(TypedDict):
    templateID: str
    buildID: str
    status: Status
    logs: list[str]
    logEntries: list[BuildLogEntry]
    reason: NotRequired[FailureReason]


class BuildLogs(TypedDict):
    logs: list[BuildLogEntry]


def _at_least(level: Level, entries: list[LogEntry]) -> list[LogEntry]:
    wanted = _LEVELS[_LEVELS.index(level) :]
    return [entry for entry in entries if entry.level in wanted]


@routes.add("POST", "/v3/templates", verb=Operation.CREATE, status=202, errors=(409,))
async def request_build(call: Call, body: NewBuild) -> RequestedBuild:
    """Reserve a build of the template `name[:tag]`, which is made if it is new."""
    if not (name := body.name or body.alias):
        raise InvalidError("the template's name is missing")
    size = build_size(call.caller, body.cpu_count, body.memory_mb, body.min_free_disk_mb or 0)
    catalog = call.core.library.catalog
    template, build = await catalog.request_build(call.caller, name, body.tags or (), size)
    return {
        "templateID": template.id,
        "buildID": build.id,
        "public": False,
        "names": [template.name],
        "aliases": [template.alias],
        "tags": build.tags,
    }


@routes.add(
    "GET", "/templates/{templateID}/files/{hash}", verb=Operation.CREATE, status=201, errors=(404,)
)
async def find_upload(call: Call, reference: str, files_hash: str) -> FileUpload:
    """Say whether the server has a COPY step's files, and where to put them."""
    library, request = call.core.library, call.request
    team_id = library.catalog.get(call.caller, reference, Operation.EXEC).team_id
    present = library.uploads.renew(team_id, files_hash)
    secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
    origin = f"{'https' if secure else 'http'}://{request.host}"
    url = f"{origin}/template-files/{library.uploads.grant(team_id, files_hash)}"
    return {"present": present, "url": url}


@routes.add(
    "PUT",
    "/template-files/{grant}",
    verb=Access.PUBLIC,
    errors=(503,),
    consumes="application/octet-stream",
)
async def upload(request: web.Request, grant: str) -> None:
    """Store a tar, compressed or not. The address is the credential."""
    await request.app[CORE].library.uploads.put(grant, body_chunks(request))


@routes.add("POST", f"/v2{_BUILD}", verb=Operation.CREATE, status=202, errors=(404, 409, 501))
async def start_build(call: Call, reference: str, build_id: str, body: BuildStart) -> None:
    """Start a reserved build. Its status tells how it goes."""
    login = body.from_image_registry
    recipe = Recipe(
        from_image=body.from_image,
        from_template=body.from_template,
        credentials=login.credentials() if login else None,
        steps=tuple(
            Step(step.type, tuple(step.args or ()), step.files_hash, bool(step.force))
            for step in body.steps or ()
        ),
        start_command=body.start_cmd or None,
        ready_command=body.ready_cmd or None,
        force=bool(body.force),
    )
    call.core.library.start_build(call.caller, reference, build_id, recipe)


@routes.add("GET", f"{_BUILD}/status", verb=Operation.READ, errors=(404,))
async def build_status(
    call: Call, reference: str, build_id: str, query: StatusQuery
) -> BuildStatus:
    """A build's status, and its log from `logsOffset` on."""
    library = call.core.library
    template = library.catalog.get(call.caller, reference)
    build = library.catalog.build(template, build_id)
    status, failure = build.status, build.failure
    entries = _at_least(query.level, await library.log(build))[query.logs_offset :][: query.limit]
    view: BuildStatus = {
        "templateID": template.id,
        "buildID": build.id,
        "status": status,
        "logs": [entry.message for entry in entries],
        "logEntries": list(map(log_view, entries)),
    }
    if failure:
        view["reason"] = {"message": failure.message}
        if failure.step:
            view["reason"]["step"] = failure.step
    return view


@routes.add("GET", f"{_BUILD}/logs", verb=Operation.READ, errors=(404,))
async def build_logs(call: Call, reference: str, build_id: str, query: LogQuery) -> BuildLogs:
    """A build's log, from a time on or back."""
    library = call.core.library
    build = library.catalog.build(library.catalog.get(call.caller, reference), build_id)
    entries = _at_least(query.level, await library.log(build))
    sign = 1 if query.direction == "forward" else -1
    if (cursor := query.cursor) is not None:
        entries = [entry for entry in entries if sign * (int(entry.time * 1000) - cursor) >= 0]
    return {"logs": list(map(log_view, entries[::sign][: query.limit]))}
