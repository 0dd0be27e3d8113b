"""Options that several shell commands take, and the completion of IDs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from keiki.cli.shell.server import Folder, Server, find
from keiki.cli.shell.text import label
from keiki.errors import InvalidError

HOUR = 3600
_COMPLETION_SECONDS = 2


def _folder(_: object, tokens: Sequence[Token]) -> Folder:
    return Folder(Path(tokens[0].value), on_command_line=tokens[0].source == "cli")


def _server(context: Any) -> Server:
    return find(context["--data-dir"].value, patience=_COMPLETION_SECONDS)


def _sandboxes(context: Any) -> dict[str, str]:
    listed = _server(context).pages("/v2/sandboxes")
    return {each["sandboxID"]: f"{each['state']} {label(each['metadata'])}" for each in listed}


def _snapshots(context: Any) -> dict[str, str]:
    return {each["snapshotID"]: "snapshot" for each in _server(context).pages("/snapshots")}


def _nodes(context: Any) -> dict[str, str]:
    return _sandboxes(context) | _snapshots(context)


def _repeatable(*names: str, help: str) -> Parameter:
    return Parameter(name=names, negative="", json_list=False, metavar="NAME=VALUE", help=help)


DataDir = Annotated[
    Folder | None,
    Parameter(
        converter=_folder,
        accepts_keys=False,
        n_tokens=1,
        env_var="KEIKI_DATA_DIR",
        metavar="PATH",
        help="Use the local server on this folder, whatever E2B_API_URL says.",
    ),
]
SandboxId = Annotated[str, Parameter(completer=_sandboxes, help="The sandbox's ID.")]
SnapshotId = Annotated[str, Parameter(completer=_snapshots, help="The snapshot's ID or name.")]
ANY_NODE = Parameter(completer=_nodes)
Flag = Annotated[bool, Parameter(negative="", show_default=False)]
AsJson = Annotated[Flag, Parameter(name="--json", help="Print JSON.")]
Variables = Annotated[list[str] | None, _repeatable("--env", "-e", help="Set a variable.")]
Metadata = Annotated[
    list[str] | None, _repeatable("--metadata", "-m", help="An entry of metadata.")
]
Lifetime = Annotated[int, Parameter(help="Seconds until it is killed.")]
Offline = Annotated[Flag, Parameter(help="Cut all egress.")]
User = Annotated[str | None, Parameter(alias="-u", help="The account, if not the default one.")]
Cwd = Annotated[str | None, Parameter(alias="-w", help="The folder, if not the user's home.")]


def pairs(texts: list[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InvalidError(f"{text!r} is not of the form NAME=VALUE.")
        found[name] = value
    return found
