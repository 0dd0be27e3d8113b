"""The `keiki` command. A subcommand's module is imported only when it runs."""

import sys

from cyclopts import App

from keiki.cli.config import apply_settings
from keiki.errors import KeikiError

_COMMANDS = {
    "setup": ("setup", "Fetch CRIU and build the base root file system."),
    "serve": ("serve", "Run the server."),
    "stop": ("stop", "Stop the server, keeping, parking or killing its sandboxes."),
    "df": ("df", "Show what uses memory and disk."),
    "env": ("env", "Print the export lines that point clients at the running server."),
    "doctor": ("doctor", "Check that this host can run and fork sandboxes."),
    "bench": ("bench", "Time forks and everything else, beside their baselines."),
    "keys": ("access", "Manage API keys."),
    "teams": ("access", "Manage teams."),
}


def main() -> None:
    about = "A sandbox server that forks running sandboxes."
    app = App(name="keiki", help=about, config=apply_settings)
    for name, (module, summary) in _COMMANDS.items():
        app.command(f"keiki.cli.{module}:{name}", name=name, help=summary)
    try:
        app()
    except KeikiError as error:
        print(f"keiki: {error.message}", file=sys.stderr)
        if error.hint:
            print(f"Fix: {error.hint}", file=sys.stderr)
        sys.exit(1)
