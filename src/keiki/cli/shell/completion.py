"""`keiki completion`."""

from typing import Literal

from keiki.cli import make_app


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a script that completes commands, flags and the server's IDs. Save it once."""
    print(make_app().generate_completion(shell=shell))
