"""Keiki's table on the host, and its way through other programs' firewalls.

These use the `nft` program rather than its library, which ends the process on a rule of someone
else's that it cannot read.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from keiki.errors import HostError
from keiki.network.nftables import INSTALL_HINT

PREFIX = "keiki"
"""A server's link, its table, and the comment on its rules elsewhere are all `keiki<number>`."""
OURS = re.compile(rf"{PREFIX}[0-9]+")

_RULES = 8
_SEARCH = "/usr/sbin:/sbin:/usr/local/sbin:/usr/bin:/bin"
_Json = dict[str, Any]


@dataclass
class Survey:
    borrowed: dict[str, set[str]] = field(default_factory=dict)
    """By Keiki table, the host's links on which forwarding is on only for Keiki's sake."""
    intact: set[str] = field(default_factory=set)
    chains: list[tuple[_Json, dict[int, str]]] = field(default_factory=list)
    """Other programs' forwarding chains, each with Keiki's passes: a link for each handle."""


def survey() -> Survey:
    found = Survey()
    for chain in _list("chain", {"chains": {}}):
        family, table = chain["family"], chain["table"]
        if chain.get("hook") != "forward" or family not in ("ip", "inet"):
            continue
        if OURS.fullmatch(table):
            listing = _nft_json([{"list": {"table": {"family": family, "name": table}}}])
            found.borrowed[table] = {n for s in _each("set", listing) for n in s.get("elem", ())}
            if len(list(_each("rule", listing))) == _RULES:
                found.intact.add(table)
        else:
            rules = _list(
                "rule", {"chain": {"family": family, "table": table, "name": chain["name"]}}
            )
            passes = {rule["handle"]: link for rule in rules if (link := _passed_by(rule))}
            found.chains.append((chain, passes))
    return found


def write_table(name: str, router: IPv4Address, borrowed: Collection[str]) -> None:
    elements = ", ".join(f'"{link}"' for link in sorted(borrowed))
    _run(
        "nft",
        "--file=-",
        text=f"""
        {_deletion(name)}
        table ip {name} {{
            set borrowed {{ type ifname; {f"elements = {{ {elements} }}" if elements else ""} }}
            chain forward {{
                type filter hook forward priority filter - 1
                iifname "{name}" ip saddr != {router} drop
                iifname "{name}" ct state invalid drop
                iifname "{name}" tcp flags syn tcp option maxseg size set rt mtu
                oifname "{name}" ct state established,related accept
                oifname "{name}" drop
                oifname "{PREFIX}*" accept
                iifname @borrowed drop
            }}
            chain hide {{
                type nat hook postrouting priority srcnat
                ip saddr {router} masquerade
            }}
        }}
        """,
    )


def delete_table(name: str) -> None:
    _run("nft", "--file=-", text=_deletion(name))


def settle_passes(found: Survey, name: str | None, live: Collection[str]) -> None:
    """Let link `name` through chains that drop by default, and remove the passes of dead links.

    An accept in one table does not overrule a drop in another. The passes go last, so that they
    replace only the default and not the operator's rules.
    """
    commands: list[_Json] = []
    for chain, passes in found.chains:
        place = {"family": chain["family"], "table": chain["table"], "chain": chain["name"]}
        commands += [
            {"delete": {"rule": {**place, "handle": handle}}}
            for handle, link in passes.items()
            if link not in live
        ]
        if name and chain.get("policy") == "drop" and name not in passes.values():
            # iptables can still read a table with rules as plain as these.
            for key in "iifname", "oifname":
                match = {"match": {"op": "==", "left": {"meta": {"key": key}}, "right": name}}
                rule = {**place, "comment": name, "expr": [match, {"accept": None}]}
                commands.append({"add": {"rule": rule}})
    if commands:
        _nft_json(commands)
    _settle_legacy_passes(name, live)


def _passed_by(rule: _Json) -> str | None:
    steps = rule["expr"]
    link = (
        str(steps[0].get("match", {}).get("right")) if steps and isinstance(steps[0], dict) else ""
    )
    # Saving and restoring with iptables turns a comment into a step that nft cannot show.
    marked = rule.get("comment") == link or any("xt" in step for step in steps)
    return link if OURS.fullmatch(link) and marked and "accept" in steps[-1] else None


def uses_legacy() -> bool:
    """Legacy iptables announces no change, so its rules have to be polled."""
    tables = []
    with suppress(FileNotFoundError):
        tables = Path("/proc/thread-self/net/ip_tables_names").read_text().split()
    return "filter" in tables and bool(_find("iptables-legacy"))


def _settle_legacy_passes(name: str | None, live: Collection[str]) -> None:
    if not uses_legacy():
        return
    listing = _run("iptables-legacy", "-w", "-S", "FORWARD")
    passes = re.findall(rf"^-A FORWARD (-[io]) ({OURS.pattern}) -j ACCEPT$", listing, re.MULTILINE)
    changes = [("-D", way, link) for way, link in passes if link not in live]
    if name and "-P FORWARD DROP" in listing:
        changes += [("-A", way, name) for way in ("-i", "-o") if (way, name) not in passes]
    for verb, way, link in changes:
        _run("iptables-legacy", "-w", verb, "FORWARD", way, link, "-j", "ACCEPT")


def _deletion(name: str) -> str:
    return f"add table ip {name}; delete table ip {name}"


def _each(kind: str, listing: list[_Json]) -> Iterator[_Json]:
    return (entry[kind] for entry in listing if kind in entry)


def _list(kind: str, what: _Json) -> Iterator[_Json]:
    return _each(kind, _nft_json([{"list": what}]))


def _nft_json(commands: list[_Json]) -> list[_Json]:
    output = _run("nft", "--json", json.dumps({"nftables": commands}))
    return list(json.loads(output)["nftables"]) if output.strip() else []


def _find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path=_SEARCH)


def _run(program: str, *arguments: str, text: str = "") -> str:
    if not (path := _find(program)):
        raise HostError(f"The program {program} is missing.", hint=INSTALL_HINT)
    done = subprocess.run(
        [path, *arguments], input=text, capture_output=True, text=True, start_new_session=True
    )
    if done.returncode:
        raise HostError(f"{program} failed: {done.stderr[:500].strip()}", hint=INSTALL_HINT)
    return done.stdout
