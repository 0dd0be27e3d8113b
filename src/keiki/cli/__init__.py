"""The `keiki` command. A subcommand's module is imported only when it runs."""

import sys

from cyclopts import App

from keiki.cli import shell
from keiki.cli.config import apply_settings
from keiki.cli.shell.text import printable_lines
from keiki.errors import KeikiError

_SERVER_COMMANDS = {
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


def make_app() -> App:
    about = "A sandbox server that forks running sandboxes."
    app = App(name="keiki", help=about, config=apply_settings)
    for name, (module, summary) in shell.COMMANDS.items():
        app.command(f"keiki.cli.shell.{module}:{name}", name=name, help=summary, group="Client")
    if sys.platform == "linux":
        for name, (module, summary) in _SERVER_COMMANDS.items():
            app.command(f"keiki.cli.{module}:{name}", name=name, help=summary, group="Server")
    return app


def main() -> None:
    app, words = make_app(), sys.argv[1:]
    try:
        if words and words[0] in shell.COMMANDS:
            shell.run(app, words)
        else:
            app(words)
    except KeikiError as error:
        print(f"keiki: {printable_lines(error.message)}", file=sys.stderr)
        if error.hint:
            print(f"Fix: {error.hint}", file=sys.stderr)
        sys.exit(shell.failure_status(words))
