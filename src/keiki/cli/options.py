"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

DEFAULT_DATA_DIR = Path("/var/lib/keiki")

DataDir = Annotated[
    Path,
    Parameter(env_var="KEIKI_DATA_DIR", help="The folder of the server's keys and snapshots."),
]
