"""Finding, listing, tagging and deleting templates. To these clients, a snapshot is one too."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, BeforeValidator
from typing_extensions import TypedDict

from keiki.api.common import Call, Reply, RouteTable, StatusError
from keiki.api.e2b.platform import template_views as shown
from keiki.api.e2b.platform.builds import Name
from keiki.api.e2b.platform.requests import Input, PageSize
from keiki.api.e2b.platform.views import page_headers
from keiki.api.e2b.wire import moment
from keiki.core import Operation, templates

routes = RouteTable()

_CommaSeparated = BeforeValidator(lambda text: text.split(","))


class Paging(Input):
    limit: PageSize = 100
    next_token: str | None = None


class BuildQuery(Paging):
    statuses: Annotated[list[templates.Status], _CommaSeparated] | None = None
    tags: Annotated[list[str], _CommaSeparated] | None = None


class Tagging(BaseModel):
    target: Name
    tags: list[Name]


class Untagging(BaseModel):
    name: Name
    tags: list[Name]


class TemplateUpdate(BaseModel):
    public: bool | None = None


class TemplateAlias(TypedDict):
    templateID: str
    public: bool


class TemplateNames(TypedDict):
    names: list[str]


class AssignedTags(TypedDict):
    buildID: str
    tags: list[str]


class TemplateTag(TypedDict):
    tag: str
    buildID: str
    createdAt: datetime


def _view(call: Call, template: templates.Template) -> shown.Template:
    return shown.template_view(template, call.core.library.catalog.builds(template))


def _builds(
    call: Call, template: templates.Template, query: BuildQuery
) -> Reply[list[shown.TemplateBuild]]:
    page = call.core.library.catalog.page_of_builds(
        template, query.statuses or (), query.tags or (), query.limit, query.next_token
    )
    builds = [shown.build_view(template, build) for build in page.items]
    return Reply(builds, headers=page_headers(page.next_token))


@routes.add("GET", "/templates", verb=Operation.READ)
async def list_all_templates(call: Call) -> list[shown.Template]:
    """The templates that the team has built, newest first."""
    page = call.core.library.catalog.page(call.caller, None, None)
    return [_view(call, template) for template in page.items]


@routes.add("GET", "/v2/templates", verb=Operation.READ)
async def list_templates(call: Call, query: Paging) -> Reply[list[shown.Template]]:
    """One page of the team's templates, newest first. X-Next-Token leads to the next."""
    page = call.core.library.catalog.page(call.caller, query.limit, query.next_token)
    return Reply([_view(call, each) for each in page.items], headers=page_headers(page.next_token))


@routes.add("GET", "/v2/templates/{templateID}", verb=Operation.READ, errors=(404,))
async def get_template(call: Call, reference: str) -> shown.Template:
    """A template, by its ID or name."""
    return _view(call, call.core.library.catalog.get(call.caller, reference))


@routes.add("GET", "/templates/{templateID}", verb=Operation.READ, errors=(404,))
async def get_template_with_builds(
    call: Call, reference: str, query: BuildQuery
) -> Reply[shown.TemplateWithBuilds]:
    """A template, with one page of its builds."""
    template = call.core.library.catalog.get(call.caller, reference)
    builds = _builds(call, template, query)
    return Reply({**_view(call, template), "builds": builds.value}, headers=builds.headers)


@routes.add("GET", "/templates/{templateID}/builds", verb=Operation.READ, errors=(404,))
async def list_builds(
    call: Call, reference: str, query: BuildQuery
) -> Reply[list[shown.TemplateBuild]]:
    """One page of a template's builds, newest first."""
    return _builds(call, call.core.library.catalog.get(call.caller, reference), query)


@routes.add("PATCH", "/v2/templates/{templateID}", verb=Operation.CREATE, errors=(404, 501))
@routes.add("PATCH", "/templates/{templateID}", verb=Operation.CREATE, errors=(404, 501))
async def update_template(call: Call, reference: str, body: TemplateUpdate) -> TemplateNames:
    """A template is its team's alone, so `public` can only be false."""
    template = call.core.library.catalog.get(call.caller, reference)
    if body.public:
        raise StatusError(501, "Public templates are not supported by this server")
    return {"names": [template.name]}


@routes.add("GET", "/templates/aliases/{alias}", verb=Operation.READ, errors=(404,))
async def find_template(call: Call, alias: str) -> TemplateAlias:
    """Look up a template that sandboxes can be created from, or a snapshot, by name."""
    core, caller = call.core, call.caller
    if template := core.library.catalog.find(caller.team, alias):
        if ":" in alias or not template.tags:
            core.library.catalog.tagged(template, alias)
        return {"templateID": template.id, "public": False}
    if alias in (templates.INTERPRETER, *(each.id for each in core.templates(caller))):
        return {"templateID": alias, "public": True}
    return {"templateID": core.get_snapshot(caller, alias).id, "public": False}


@routes.add("DELETE", "/templates/{templateID}", verb=Operation.DELETE, status=204, errors=(404,))
async def delete_template(call: Call, reference: str) -> None:
    """Delete a template or a snapshot. Sandboxes made from it go on."""
    if call.core.library.catalog.find(call.caller.team, reference):
        await call.core.library.delete(call.caller, reference)
    else:
        await call.core.delete_snapshot(call.caller, reference)


@routes.add("POST", "/templates/tags", verb=Operation.SNAPSHOT, status=201, errors=(404,))
async def assign_tags(call: Call, body: Tagging) -> AssignedTags:
    """Give more tags to the build that `target`, a `name[:tag]`, names."""
    build, tags = await call.core.library.catalog.assign_tags(call.caller, body.target, body.tags)
    return {"buildID": build.id, "tags": tags}


@routes.add("DELETE", "/templates/tags", verb=Operation.DELETE, status=204, errors=(404,))
async def remove_tags(call: Call, body: Untagging) -> None:
    """Remove tags. A build that is left with none is freed, unless it is the latest."""
    await call.core.library.catalog.remove_tags(call.caller, body.name, body.tags)


@routes.add("GET", "/templates/{templateID}/tags", verb=Operation.READ, errors=(404,))
async def list_tags(call: Call, reference: str) -> list[TemplateTag]:
    """A template's tags."""
    return [
        {"tag": name, "buildID": tag.build_id, "createdAt": moment(tag.assigned_at)}
        for name, tag in call.core.library.catalog.get(call.caller, reference).tags.items()
    ]
