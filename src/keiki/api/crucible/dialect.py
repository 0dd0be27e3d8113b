"""crucible's way of naming things and of saying that a request failed."""

import re
from typing import Annotated

from aiohttp import web
from pydantic import AfterValidator, BaseModel, WithJsonSchema

from keiki.api.common import Dialect, Problem, bearer_token, json_response
from keiki.core import (
    SandboxNotFoundError,
    SnapshotNotFoundError,
    State,
    StateError,
    TemplateNotFoundError,
)
from keiki.core.agent import PathNotFoundError
from keiki.core.volumes import VolumeExistsError, VolumeInUseError, VolumeNotFoundError

SANDBOX_PREFIX = "sbx_"
SNAPSHOT_PREFIX = "snap_"


def _id_rules(prefix: str) -> tuple[AfterValidator, WithJsonSchema]:
    pattern = re.compile(f"{prefix}[0-9a-vA-V]+")

    def strip_prefix(text: str) -> str:
        if not pattern.fullmatch(text):
            raise ValueError(f"expected {prefix} followed by characters from 0-9 and a-v")
        return text.removeprefix(prefix)

    schema = {"type": "string", "pattern": f"^{pattern.pattern}$"}
    return AfterValidator(strip_prefix), WithJsonSchema(schema)


_sandbox_check, _sandbox_schema = _id_rules(SANDBOX_PREFIX)
_snapshot_check, _snapshot_schema = _id_rules(SNAPSHOT_PREFIX)

# A handler receives these without their prefix, as the core knows them.
SandboxId = Annotated[str, _sandbox_check, _sandbox_schema]
SnapshotId = Annotated[str, _snapshot_check, _snapshot_schema]


class ErrorResponse(BaseModel):
    error: str
    code: str | None = None


def _render_error(problem: Problem) -> web.Response:
    status, code = problem.status, None
    match problem.cause:
        case SandboxNotFoundError():
            code = "not_found"
        case SnapshotNotFoundError():
            code = "snapshot_not_found"
        case PathNotFoundError():
            code = "file_not_found"
        case VolumeNotFoundError():
            code = "not_found"
        case VolumeExistsError():
            code = "name_taken"
        case VolumeInUseError():
            code = "in_use"
        case TemplateNotFoundError():
            status, code = 400, "invalid_config"
        case StateError(state=state):
            code = "not_asleep" if state is State.RUNNING else "not_running"
    response = json_response(ErrorResponse(error=problem.message, code=code), status)
    if status == 401:
        response.headers["WWW-Authenticate"] = 'Bearer realm="crucible"'
    return response


CRUCIBLE = Dialect(
    title="Keiki: crucible's API",
    version="0.9.7",
    find_key=bearer_token,
    security_schemes={"bearerAuth": {"type": "http", "scheme": "bearer"}},
    error_model=ErrorResponse,
    render_error=_render_error,
)
