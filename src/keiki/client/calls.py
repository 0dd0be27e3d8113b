"""Each call's request and the reading of its reply, for the sync and the async class alike."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import httpx
from e2b import ConnectionConfig, SnapshotInfo
from e2b.api import api_exception_from_code, encode_path_param, handle_api_exception
from e2b.connection_config import ApiParams
from e2b.exceptions import (
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    SandboxNotFoundException,
)
from e2b.sandbox.main import SandboxBase
from packaging.version import Version

from keiki.client.values import Change, Keep, KilledTree, Node, Task, TaskResult, Variant

T = TypeVar("T")
S = TypeVar("S", bound=SandboxBase)

Reference = str | SandboxBase | SnapshotInfo
"""A sandbox or a snapshot, or its ID or name."""

MAX_COPIES = 100
_COMMAND_SECONDS = 60
_MAP_FIELDS = {
    **{name: name for name in ("cmd", "cwd", "user", "metadata", "keep", "timeout")},
    "envs": "envVars",
    "command_timeout": "commandTimeout",
    "allow_internet_access": "allow_internet_access",
}


@dataclass(frozen=True)
class Call(Generic[T]):
    config: ConnectionConfig
    request: dict[str, Any]
    """httpx's arguments."""
    parse: Callable[[httpx.Response], T]

    def result(self, reply: httpx.Response) -> T:
        if not reply.is_success:
            raise failure(reply)
        return self.parse(reply)


class MapOptions(ApiParams, total=False):
    cmd: str
    """For the tasks that have none."""
    cwd: str
    user: str
    envs: Mapping[str, str]
    metadata: Mapping[str, str]
    keep: Keep
    """Which copies stay: "none" (the default), "all", or the "first" that succeeds."""
    command_timeout: int
    """Seconds, 60 by default."""
    timeout: int
    """Seconds that a kept copy lives, 300 by default."""
    allow_internet_access: bool
    """By default egress is cut if no copy is kept, and is otherwise the source's."""


class MapCall(Generic[S]):
    """Give `feed` the reply's bytes, then call `finish`."""

    def __init__(self, sandbox: S, tasks: Sequence[Task | str], options: MapOptions) -> None:
        if isinstance(tasks, str):
            raise InvalidArgumentException("tasks must be a list, even of one command")
        _check_count("the number of tasks", len(tasks))
        rest: Any = dict(options)
        body = _given(**{field: rest.pop(name, None) for name, field in _MAP_FIELDS.items()})
        body["tasks"] = [_task(Task(task) if isinstance(task, str) else task) for task in tasks]
        self._calls = Calls(sandbox, rest)
        self._missing = len(tasks)
        self._line = bytearray()
        self.config = self._calls.config
        patience = self.config.request_timeout
        self.request: dict[str, Any] = {
            "method": "POST",
            "url": f"/sandboxes/{encode_path_param(sandbox.sandbox_id)}/map",
            "json": body,
            "timeout": patience and patience + body.setdefault("commandTimeout", _COMMAND_SECONDS),
        }

    def feed(self, chunk: bytes) -> list[TaskResult[S]]:
        self._line += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._line = self._line.split(b"\n")
        results = [self._result(json.loads(line)) for line in lines if line]
        self._missing -= len(results)
        return results

    def finish(self) -> None:
        if self._missing:
            raise SandboxException(f"The map's reply ended with {self._missing} results missing")

    def _result(self, line: Mapping[str, Any]) -> TaskResult[S]:
        return TaskResult(
            index=line["index"],
            status=line["status"],
            exit_code=line.get("exitCode"),
            stdout=line.get("stdout", ""),
            stderr=line.get("stderr", ""),
            duration_ms=line.get("durationMs"),
            error=_embedded(line["error"]) if "error" in line else None,
            sandbox=self._calls.handle(line["sandbox"]) if "sandbox" in line else None,
        )


class Calls(Generic[S]):
    def __init__(self, sandbox: S, options: ApiParams) -> None:
        if unknown := options.keys() - ApiParams.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._class = type(sandbox)
        self._id = encode_path_param(sandbox.sandbox_id)
        self._settings = sandbox.connection_config.get_api_params(**options)
        self.config = ConnectionConfig(**self._settings)

    def handle(self, described: Mapping[str, Any]) -> S:
        headers = {
            "E2b-Sandbox-Id": described["sandboxID"],
            "E2b-Sandbox-Port": str(ConnectionConfig.envd_port),
            "X-Access-Token": described["envdAccessToken"],
        }
        return self._class(
            sandbox_id=described["sandboxID"],
            sandbox_domain=described.get("domain"),
            envd_version=Version(described["envdVersion"]),
            envd_access_token=described["envdAccessToken"],
            traffic_access_token=described.get("trafficAccessToken"),
            connection_config=ConnectionConfig(extra_sandbox_headers=headers, **self._settings),
        )

    def fork(
        self,
        timeout: int | None,
        count: int | None,
        common: Variant,
        copies: Sequence[Variant] | None,
        allow_internet_access: bool | None,
    ) -> Call[list[S | Exception]]:
        if count is not None:
            _check_count("count", count)
        if copies is not None:
            _check_count("the number of copies", len(copies))
        body = _given(
            timeout=timeout,
            count=count,
            copies=copies and [_variant(copy) for copy in copies],
            allow_internet_access=allow_internet_access,
            **_variant(common),
        )

        def parse(reply: httpx.Response) -> list[S | Exception]:
            return [
                self.handle(entry["sandbox"]) if "sandbox" in entry else _embedded(entry["error"])
                for entry in reply.json()
            ]

        return self._call("POST", f"/sandboxes/{self._id}/fork", parse, json=body)

    def rollback(self, snapshot: str | SnapshotInfo) -> Call[None]:
        body = {"snapshotID": _id_of(snapshot)}
        return self._call("POST", f"/sandboxes/{self._id}/rollback", lambda _: None, json=body)

    def promote(self) -> Call[S]:
        return self._call("POST", f"/sandboxes/{self._id}/promote", lambda r: self.handle(r.json()))

    def diff(
        self, path: str, against: Reference | None, exclude: str | Sequence[str]
    ) -> Call[list[Change]]:
        def parse(reply: httpx.Response) -> list[Change]:
            return [Change(change["path"], change["kind"]) for change in reply.json()]

        query = _diff_query(path, against, exclude)
        return self._call("GET", f"/sandboxes/{self._id}/diff", parse, params=query)

    def patch(
        self, path: str, against: Reference | None, exclude: str | Sequence[str]
    ) -> Call[bytes]:
        query = _diff_query(path, against, exclude) | {"format": "patch"}
        return self._call("GET", f"/sandboxes/{self._id}/diff", lambda r: r.content, params=query)

    def lineage(self, disk: bool) -> Call[list[Node]]:
        path = f"/lineage/{self._id}" if self._id else "/lineage"
        return self._call("GET", path, lambda r: [*map(_node, r.json())], params={"disk": disk})

    def kill_tree(self, keep_root: bool, snapshots: bool) -> Call[KilledTree]:
        def parse(reply: httpx.Response) -> KilledTree:
            killed = reply.json()
            return KilledTree(killed["sandboxes"], killed["snapshots"])

        query = {"keepRoot": keep_root, "snapshots": snapshots}
        return self._call("DELETE", f"/lineage/{self._id}", parse, params=query)

    def _call(
        self, method: str, url: str, parse: Callable[[httpx.Response], T], **arguments: object
    ) -> Call[T]:
        return Call(self.config, {"method": method, "url": url, **arguments}, parse)


def failure(reply: httpx.Response) -> Exception:
    error: Exception = handle_api_exception(reply)
    if reply.status_code != 404:
        return error
    message = str(error).removeprefix("404: ")
    return (SandboxNotFoundException if message.startswith("Sandbox") else NotFoundException)(
        message
    )


def _embedded(error: Mapping[str, Any]) -> Exception:
    return api_exception_from_code(error["code"], error["message"])


def _check_count(what: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_COPIES:
        raise InvalidArgumentException(f"{what} must be an integer between 1 and {MAX_COPIES}")


def _given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _id_of(reference: Reference) -> str:
    if isinstance(reference, SandboxBase):
        return reference.sandbox_id
    return reference.snapshot_id if isinstance(reference, SnapshotInfo) else reference


def _variant(variant: Variant) -> dict[str, Any]:
    return _given(envVars=dict(variant.envs) or None, metadata=dict(variant.metadata) or None)


def _task(task: Task) -> dict[str, Any]:
    files = [
        {"path": path, "base64": base64.b64encode(_bytes(content)).decode()}
        for path, content in task.files.items()
    ]
    return _given(cmd=task.cmd, cwd=task.cwd, files=files or None, **_variant(task))


def _bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _diff_query(
    path: str, against: Reference | None, exclude: str | Sequence[str]
) -> dict[str, Any]:
    patterns = exclude if isinstance(exclude, str) else ",".join(exclude)
    return _given(path=path, against=against and _id_of(against), exclude=patterns or None)


def _node(node: Mapping[str, Any]) -> Node:
    return Node(
        id=node["id"],
        kind=node["kind"],
        parent_id=node["parentID"],
        state=node["state"],
        name=node["name"],
        template_id=node["templateID"],
        created_at=datetime.fromisoformat(node["createdAt"]),
        metadata=node["metadata"],
        private_memory_bytes=node["privateMemoryBytes"],
        shared_memory_bytes=node["sharedMemoryBytes"],
        disk_bytes=node["diskBytes"],
    )
