"""`keiki create`, `ls`, `pause`, `kill` and `logs`."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import quote, urlencode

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
    Variables,
    pairs,
)
from keiki.cli.shell.progress import Progress
from keiki.cli.shell.server import RefusedError, Server, find, route
from keiki.errors import InvalidError

_POLL_SECONDS = 0.25
_BUSY_POLL_SECONDS = 0.02


def create(
    template: Annotated[str, Parameter(help="A template or a snapshot.")] = "base",
    /,
    *,
    timeout: Lifetime = HOUR,
    env: Variables = None,
    metadata: Metadata = None,
    offline: Offline = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Start a sandbox, and print its ID."""
    body = {
        "templateID": template,
        "timeout": timeout,
        "envVars": pairs(env),
        "metadata": pairs(metadata),
        "allow_internet_access": False if offline else None,
    }
    with Progress("Starting"):
        sandbox = find(data_dir).call("POST", "/v2/sandboxes", body)
    text.print_result(sandbox, sandbox["sandboxID"], as_json)


def ls(
    *,
    metadata: Annotated[Metadata, Parameter(help="Only those with this metadata.")] = None,
    quiet: Annotated[Flag, Parameter(alias="-q", help="Print only IDs.")] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """List running and paused sandboxes, oldest first."""
    wanted = urlencode({quote(name): quote(value) for name, value in pairs(metadata).items()})
    listed = list(find(data_dir).pages("/v2/sandboxes", {"metadata": wanted, "order": "asc"}))
    if as_json:
        text.print_json(listed)
    elif quiet:
        sys.stdout.writelines(f"{sandbox['sandboxID']}\n" for sandbox in listed)
    else:
        head = ("ID", "STATE", "TEMPLATE", "AGE", "ENDS IN", "METADATA")
        text.print_table(head, list(map(_row, listed)))


def _row(sandbox: Any) -> list[str]:
    end = sandbox["endAt"] if sandbox["state"] == "running" else sandbox["expiresAt"]
    return [
        sandbox["sandboxID"],
        sandbox["state"],
        sandbox.get("alias") or sandbox["templateID"],
        text.time_since(sandbox["startedAt"]),
        text.time_until(end) if end else "never",
        text.label(sandbox["metadata"]),
    ]


def pause(sandbox: SandboxId, /, *, as_json: AsJson = False, data_dir: DataDir = None) -> None:
    """Store a sandbox and stop it. The next exec, shell or cp resumes it."""
    with Progress("Pausing"):
        find(data_dir).call("POST", route("/sandboxes/{}/pause", sandbox), {})
    if as_json:
        text.print_json({"sandboxID": sandbox, "state": "paused"})


def kill(
    *sandboxes: Annotated[str, ANY_NODE, Parameter(help="Their IDs.")],
    tree: Annotated[Flag, Parameter(help="Kill their descendants too.")] = False,
    keep_root: Annotated[Flag, Parameter(help="With --tree, kill only the descendants.")] = False,
    snapshots: Annotated[Flag, Parameter(help="Delete snapshots too.")] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> int:
    """Kill sandboxes, and print the IDs of what went."""
    if not sandboxes:
        raise InvalidError("No sandbox is named.", hint="For all: keiki kill $(keiki ls -q)")
    if keep_root and not tree:
        raise InvalidError("--keep-root needs --tree.")
    server = find(data_dir)
    query = {"keepRoot": keep_root, "snapshots": snapshots}
    gone: dict[str, dict[str, None]] = {"sandboxes": {}, "snapshots": {}}
    failures = []
    with Progress("Killing"):
        for name in sandboxes:
            if any(name in ids for ids in gone.values()):
                continue
            try:
                if tree:
                    went = server.call("DELETE", route("/lineage/{}", name), query=query)
                else:
                    went = _kill_one(server, name, snapshots)
            except (RefusedError, InvalidError) as error:
                failures.append(f"{name}: {error.message}")
                continue
            for kind, ids in went.items():
                gone[kind].update(dict.fromkeys(ids))
    lines = "\n".join([*gone["sandboxes"], *gone["snapshots"]])
    text.print_result({kind: list(ids) for kind, ids in gone.items()}, lines, as_json)
    return text.print_failures(failures)


def _kill_one(server: Server, name: str, snapshots: bool) -> dict[str, list[str]]:
    if snapshots:
        node, *_ = server.call("GET", route("/lineage/{}", name), query={"disk": False})
        if node["kind"] == "snapshot":
            server.call("DELETE", route("/templates/{}", node["id"]))
            return {"snapshots": [node["id"]]}
    server.call("DELETE", route("/sandboxes/{}", name))
    return {"sandboxes": [name]}


def logs(
    sandbox: SandboxId,
    /,
    *,
    follow: Annotated[Flag, Parameter(alias="-f", help="Go on until the sandbox ends.")] = False,
    as_json: Annotated[AsJson, Parameter(help="Print a line of JSON for each entry.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Print a sandbox's recent events and output, even after it has ended."""
    server, path = find(data_dir), route("/v2/sandboxes/{}/logs", sandbox)
    mid_line = False
    for entries in _log_pages(server, path):
        for entry in entries:
            message, is_event = entry["message"], entry["fields"]["stream"] == "event"
            if as_json:
                print(json.dumps(entry))
            elif is_event:
                clock = f"{_time(entry).astimezone():%H:%M:%S}"
                print("\n" * mid_line + f"[{clock}] {text.printable(message)}")
            else:
                print(text.printable_lines(message), end="")
            mid_line = not (is_event or message.endswith("\n"))
            follow &= not (is_event and message.startswith("ended: "))
        sys.stdout.flush()
        if not follow:
            return


def _log_pages(server: Server, path: str) -> Iterator[list[Any]]:
    """The newest entries, and then without end those that follow them."""
    page = server.call("GET", path, query={"direction": "backward"})["logs"][::-1]
    yield page
    while True:
        # A cursor is in whole milliseconds, so each page begins with some of the last one.
        cursor = int(_time(page[-1]).timestamp() * 1000) - 1 if page else 0
        last = page[-1]["timestamp"] if page else None
        fresh = page = server.call("GET", path, query={"cursor": cursor})["logs"]
        if last in (times := [entry["timestamp"] for entry in page]):
            fresh = page[times.index(last) + 1 :]
        elif last:
            print("keiki: Some output is missing: it outran the log.", file=sys.stderr)
        yield fresh
        time.sleep(_BUSY_POLL_SECONDS if fresh else _POLL_SECONDS)


def _time(entry: Any) -> datetime:
    return datetime.fromisoformat(entry["timestamp"])
