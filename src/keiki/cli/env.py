import shlex

from keiki.cli.address import find_server
from keiki.cli.options import DEFAULT_DATA_DIR, DataDir


def env(*, data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Print the export lines that point E2B's and crucible's clients at the running server."""
    address = find_server(data_dir)

    from keiki.core import read_first_key

    for name, value in address.environment(read_first_key(data_dir)).items():
        print(f"export {name}={shlex.quote(value)}")
