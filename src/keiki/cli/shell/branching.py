"""`keiki fork`, `snapshot`, `rollback`, `promote`, `diff` and `tree`."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from keiki.cli.shell import text
from keiki.cli.shell.options import (
    ANY_NODE,
    HOUR,
    AsJson,
    DataDir,
    Flag,
    Lifetime,
    Metadata,
    Offline,
    SandboxId,
    SnapshotId,
    Variables,
    pairs,
)
from keiki.cli.shell.progress import Progress
from keiki.cli.shell.server import find, route
from keiki.errors import InvalidError

_MAX_INDENT = 24


def fork(
    sandbox: SandboxId,
    /,
    *,
    count: Annotated[int, Parameter(alias="-n", help="How many copies, up to 100.")] = 1,
    timeout: Annotated[Lifetime, Parameter(help="Seconds until the copies are killed.")] = HOUR,
    env: Variables = None,
    metadata: Metadata = None,
    offline: Offline = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> int:
    """Copy a sandbox with its memory and processes, and print the copies' IDs."""
    body = {
        "count": count,
        "timeout": timeout,
        "envVars": pairs(env),
        "metadata": pairs(metadata),
        "allow_internet_access": False if offline else None,
    }
    with Progress("Forking"):
        results = find(data_dir).call("POST", route("/sandboxes/{}/fork", sandbox), body)
    ids = [result["sandbox"]["sandboxID"] for result in results if "sandbox" in result]
    text.print_result(results, "\n".join(ids), as_json)
    return text.print_failures([each["error"]["message"] for each in results if "error" in each])


def snapshot(
    sandbox: SandboxId,
    /,
    *,
    name: Annotated[str | None, Parameter(help="A name to find it by.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Store a sandbox's memory and files, and print the snapshot's ID."""
    with Progress("Storing"):
        made = find(data_dir).call(
            "POST", route("/sandboxes/{}/snapshots", sandbox), {"name": name}
        )
    text.print_result(made, made["snapshotID"], as_json)


def rollback(
    sandbox: SandboxId,
    snapshot: SnapshotId,
    /,
    *,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Return a sandbox's memory and files to a snapshot's. Its ID stays."""
    body = {"snapshotID": snapshot}
    with Progress("Rolling back"):
        find(data_dir).call("POST", route("/sandboxes/{}/rollback", sandbox), body)
    text.print_result({"sandboxID": sandbox, **body}, "", as_json)


def promote(fork: SandboxId, /, *, as_json: AsJson = False, data_dir: DataDir = None) -> None:
    """Make a fork take its parent's place, and print the parent's ID."""
    with Progress("Promoting"):
        parent = find(data_dir).call("POST", route("/sandboxes/{}/promote", fork))
    text.print_result(parent, parent["sandboxID"], as_json)


def diff(
    sandbox: SandboxId,
    path: Annotated[str, Parameter(help="Only this absolute path, and what is beneath it.")] = "/",
    /,
    *,
    against: Annotated[str | None, ANY_NODE, Parameter(help="A snapshot or a sandbox.")] = None,
    exclude: Annotated[
        list[str] | None,
        Parameter(alias="-x", negative="", json_list=False, help="A pattern to leave out."),
    ] = None,
    patch: Annotated[Flag, Parameter(alias="-p", help="Print a patch for `git apply`.")] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """List the files that changed since a sandbox was forked or created."""
    if patch and as_json:
        raise InvalidError("Give --patch or --json, not both.")
    if not path.startswith("/"):
        raise InvalidError(f"The path {path!r} is not absolute.")
    server, target = find(data_dir), route("/sandboxes/{}/diff", sandbox)
    query = {"path": path, "against": against, "exclude": ",".join(exclude or ())}
    if not patch:
        with Progress("Comparing"):
            changes = server.call("GET", target, query=query)
        lines = (f"{each['kind'][0].upper()} {text.printable(each['path'])}" for each in changes)
        text.print_result(changes, "\n".join(lines), as_json)
        return
    query["format"] = "patch"
    with Progress("Comparing"), server.open("GET", target, query=query) as reply:
        content = b"".join(server.chunks(reply))
    if sys.stdout.isatty():
        print(text.printable_lines(content.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(content)


def tree(
    root: Annotated[
        str | None, ANY_NODE, Parameter(help="Start at this sandbox or snapshot.")
    ] = None,
    /,
    *,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Show which sandbox or snapshot came from which, with their memory and disk."""
    with Progress("Measuring"):
        nodes = find(data_dir).call(
            "GET", "/lineage" if root is None else route("/lineage/{}", root)
        )
    if as_json:
        text.print_json(nodes)
        return
    rows = [
        [
            branch + node["id"],
            "snapshot" if node["kind"] == "snapshot" else node["state"],
            *(
                text.size(node[f"{part}Bytes"])
                for part in ("privateMemory", "sharedMemory", "disk")
            ),
            node["name"] or text.label(node["metadata"]),
        ]
        for branch, node in zip(_branches(nodes), nodes, strict=True)
    ]
    text.print_table(("ID", "STATE", "PRIVATE", "SHARED", "DISK", "NAME OR METADATA"), rows)


def _branches(nodes: list[Any]) -> Iterator[str]:
    """The lines to the left of each node. They come depth first."""
    youngest = {node["parentID"]: node["id"] for node in nodes}
    indents: dict[str, str] = {}
    for node in nodes:
        indent = indents.get(node["parentID"])
        if indent is None:
            indents[node["id"]] = ""
            yield ""
            continue
        last = youngest[node["parentID"]] == node["id"]
        indents[node["id"]] = (indent + ("   " if last else "│  "))[-3 * _MAX_INDENT :]
        yield indent + ("└─ " if last else "├─ ")
