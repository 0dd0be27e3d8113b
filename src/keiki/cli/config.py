"""Settings from a file and the environment.

Every flag of `keiki serve` is a setting: `--max-sandboxes` is also `KEIKI_MAX_SANDBOXES`, and
`max_sandboxes` in the file. A flag wins over a variable, and a variable over the file.
"""

import os
import tomllib
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict, Env

from keiki.errors import InvalidError

DEFAULT_FILE = Path("/etc/keiki/keiki.toml")


def apply_settings(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill in what the command line left out. Commands other than `serve` take the data folder."""
    serving = commands == ("serve",)
    flags = {name for argument in arguments for name in argument.names}
    if serving:
        Env("KEIKI_", command=False)(app, commands, arguments)
    elif "--data-dir" not in flags or arguments["--data-dir"].tokens:
        return
    given = arguments["--config"].tokens if serving else []
    named = given[0].value if given else os.environ.get("KEIKI_CONFIG")
    file = Path(named or DEFAULT_FILE)
    if not named and not os.path.exists(file):
        return
    settings = _read(file)
    if not serving:
        settings = {name: value for name, value in settings.items() if name == "data-dir"}
    for name in settings:
        if name == "config" or f"--{name}" not in flags:
            raise InvalidError(
                f"{file} has the unknown setting {name.replace('-', '_')!r}.",
                hint="The settings are the flags of `keiki serve --help`, such as max_sandboxes.",
            )
    Dict(settings, source=str(file), use_commands_as_keys=False)(app, commands, arguments)


def _read(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidError(f"Cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidError(f"{file} is not TOML in UTF-8: {error}") from None
    settings = {name.lower().replace("_", "-"): value for name, value in table.items()}
    if len(settings) < len(table):
        raise InvalidError(f"{file} has one setting under two spellings.")
    return settings
