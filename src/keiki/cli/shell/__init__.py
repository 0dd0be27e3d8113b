"""The commands that are clients of a server. They run on macOS and Windows too.

Scripts call them in loops, and importing E2B's SDK takes several times as long as a fork. It also
decodes commands' output, which a pipe must not. So they use the standard library's HTTP.
"""

import io
import os
import sys

from cyclopts import App

from keiki.errors import KeikiError

COMMANDS = {
    "create": ("sandboxes", "Start a sandbox."),
    "ls": ("sandboxes", "List sandboxes."),
    "exec": ("running", "Run a command in a sandbox."),
    "shell": ("running", "Open a terminal in a sandbox."),
    "cp": ("copying", "Copy a file or a folder into or out of a sandbox."),
    "fork": ("branching", "Copy a running sandbox, memory and all."),
    "snapshot": ("branching", "Store a sandbox's memory and files."),
    "rollback": ("branching", "Return a sandbox to a snapshot."),
    "diff": ("branching", "List a sandbox's changed files, or print a patch."),
    "promote": ("branching", "Make a fork take its parent's place."),
    "tree": ("branching", "Show the tree of sandboxes and snapshots."),
    "logs": ("sandboxes", "Print a sandbox's events and output."),
    "pause": ("sandboxes", "Store a sandbox and stop it."),
    "kill": ("sandboxes", "Kill sandboxes."),
    "mcp": ("agents", "Give an agent these as MCP tools."),
    "completion": ("completion", "Print a script that completes commands and IDs."),
}
_RUN_GUEST_COMMANDS = ("exec", "shell")
_THEIR_VALUED_OPTIONS = {"-e", "--env", "-w", "--cwd", "-u", "--user", "--timeout", "--data-dir"}
_NOT_THE_GUESTS = 125
_BROKEN_PIPE = 141


def run(app: App, words: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(fence_command(words) if words[0] in _RUN_GUEST_COMMANDS else words)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)  # Python's own exit would flush again, and complain.
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise KeikiError(f"{place}{error.strerror or error}") from None


def failure_status(words: list[str]) -> int:
    """Where the status is a guest's, Keiki's own failures need one that stands out."""
    return _NOT_THE_GUESTS if words and words[0] in _RUN_GUEST_COMMANDS else 1


def fence_command(words: list[str]) -> list[str]:
    """Put `--` before the guest's command, so that the flag in `exec ID python -u` is not ours."""
    position, seen_sandbox = 1, False
    while position < len(words) and (word := words[position]) != "--":
        if not word.startswith("-"):
            if seen_sandbox:
                return [*words[:position], "--", *words[position:]]
            seen_sandbox = True
        position += 2 if word in _THEIR_VALUED_OPTIONS else 1
    return words
