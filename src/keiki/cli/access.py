"""`keiki keys` and `keiki teams`. A running server sees each change at its next request."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keiki.cli.options import DEFAULT_DATA_DIR, DataDir
from keiki.core import Policy
from keiki.core.access import DEFAULT_TEAM, Access, parse_policy
from keiki.errors import InvalidError

keys = App(name="keys", help="Create, list and revoke API keys.")
teams = App(name="teams", help="Create, limit, block and ban teams.")

AsJson = Annotated[bool, Parameter(name="--json", negative="", help="Print JSON.")]
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@keys.command(name="create")
def create_key(
    *,
    team: str = DEFAULT_TEAM,
    name: str = "",
    policy: Path | None = None,
    ttl: str | None = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Make a key and print it. Only its hash is kept.

    Parameters
    ----------
    team: The team whose sandboxes and snapshots the key sees.
    name: A label for `keiki keys list`.
    policy: A JSON file that scopes the key.
    ttl: How long the key lasts, such as 90s, 30m, 24h or 7d.
    """
    scope = _read_policy(policy) if policy else None
    lifetime = None if ttl is None else _seconds(ttl)
    with Access.open(data_dir) as access:
        key, secret = access.create_key(team, name=name, policy=scope, lifetime=lifetime)
    print(f"Key {key.id} of team {team}. It cannot be shown again.", file=sys.stderr)
    print(secret)


@keys.command(name="list")
def list_keys(
    *, team: str | None = None, as_json: AsJson = False, data_dir: DataDir = DEFAULT_DATA_DIR
) -> None:
    """List the keys of one team, or of all."""
    with Access.open(data_dir) as access:
        wanted = access.team(team).id if team else None
        all_teams, all_keys = access.load()
    names = {each.id: each.name for each in all_teams}
    rows = [
        {
            "id": key.id,
            "team": names[key.team_id],
            "name": key.name,
            "status": key.status,
            "created": _date(key.created_at),
            "expires": _date(key.expires_at),
            "policy": key.policy and key.policy.model_dump(mode="json", exclude_defaults=True),
        }
        for key in all_keys
        if wanted in (None, key.team_id)
    ]
    _show(rows, ("id", "team", "name", "status", "expires", "policy"), as_json)


@keys.command(name="revoke")
def revoke_key(key_id: str, /, *, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """End a key, and the sandbox access tokens that it was given."""
    with Access.open(data_dir) as access:
        key = access.revoke_key(key_id)
    print(f"Revoked key {key.id}.")
    if key.first:
        print("It was the first key. The server makes a new one when it next starts.")


@teams.command(name="create")
def create_team(name: str, /, *, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Make a team."""
    with Access.open(data_dir) as access:
        team = access.create_team(name)
    print(f"Created team {team.name}. Give it a key with `keiki keys create --team {team.name}`.")


@teams.command(name="list")
def list_teams(*, as_json: AsJson = False, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """List the teams and their limits. A limit of 0 is no limit."""
    with Access.open(data_dir) as access:
        all_teams, _ = access.load()
    rows = [
        asdict(team)
        | {
            "created_at": _date(team.created_at),
            "status": "banned" if team.banned else "blocked" if team.blocked else "active",
        }
        for team in all_teams
    ]
    limits = (
        "max_sandboxes",
        "max_memory_mib",
        "max_volume_mib",
        "requests_per_second",
        "request_burst",
    )
    _show(rows, ("name", "status", *limits, "reason"), as_json)


@teams.command(name="limit")
def limit_team(
    name: str,
    /,
    *,
    max_sandboxes: int | None = None,
    max_memory_mib: int | None = None,
    max_volume_mib: int | None = None,
    requests_per_second: int | None = None,
    request_burst: int | None = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Change a team's limits. 0 is no limit. What already runs goes on.

    Parameters
    ----------
    max_sandboxes: Sandboxes running at once.
    max_memory_mib: The sizes of its running sandboxes plus the memory that its snapshots hold.
    max_volume_mib: The sizes of its volumes, however little they hold.
    requests_per_second: The sustained rate of requests with the team's keys.
    request_burst: Requests that may come at once.
    """
    given = {
        "max_sandboxes": max_sandboxes,
        "max_memory_mib": max_memory_mib,
        "max_volume_mib": max_volume_mib,
        "requests_per_second": requests_per_second,
        "request_burst": request_burst,
    }
    changes = {field: value for field, value in given.items() if value is not None}
    if not changes:
        raise InvalidError("No limit was given", hint="See `keiki teams limit --help`.")
    _change(data_dir, name, "has its new limits", **changes)


@teams.command
def block(name: str, /, *, reason: str = "", data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Let a team only read and delete. Its refusals show the reason."""
    _change(data_dir, name, "is blocked", blocked=True, reason=reason)


@teams.command
def unblock(name: str, /, *, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Undo `block`."""
    _change(data_dir, name, "is not blocked", blocked=False, reason="")


@teams.command
def ban(name: str, /, *, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Refuse every request of a team. Its sandboxes and snapshots stay."""
    _change(data_dir, name, "is banned", banned=True)


@teams.command
def unban(name: str, /, *, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Undo `ban`."""
    _change(data_dir, name, "is not banned", banned=False)


def _change(data_dir: Path, name: str, outcome: str, /, **changes: bool | int | str) -> None:
    with Access.open(data_dir) as access:
        access.change_team(name, **changes)
    print(f"Team {name} {outcome}.")


def _read_policy(path: Path) -> Policy:
    try:
        return parse_policy(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InvalidError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not UTF-8 text") from None


def _seconds(duration: str) -> int:
    if not re.fullmatch(r"([0-9]{1,10}[smhd])+", duration):
        raise InvalidError(f"{duration!r} is not a duration such as 90s, 30m, 24h or 7d")
    return sum(int(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(r"(\d+)(\w)", duration))


def _date(when: float | None) -> str | None:
    return None if when is None else f"{datetime.fromtimestamp(when, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _show(rows: Sequence[Mapping[str, object]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.replace("_", " "), no_wrap=column == "id", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(row[column])) for column in columns))
    Console().print(table)


def _cell(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else "" if value is None else str(value)
