"""A kernel is older than its sandbox, so it asks the agent's files which one it is in now."""

import json
from pathlib import Path


def environment() -> dict[str, str]:
    """The sandbox's variables, E2B_SANDBOX_ID among them."""
    try:
        return dict(json.loads(Path("/run/keiki/environment.json").read_bytes()))
    except (OSError, ValueError):
        return {}


class Variables:
    """Says what to change in a kernel's environment before each cell."""

    def __init__(self) -> None:
        self._known = environment()

    def changes(self) -> dict[str, str]:
        """Only what the sandbox has changed, so that a cell's own settings survive a fork."""
        before, self._known = self._known, environment()
        return {name: value for name, value in self._known.items() if before.get(name) != value}
