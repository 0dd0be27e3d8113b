"""`keiki mcp`."""

import os

from keiki.cli.shell.options import DataDir
from keiki.cli.shell.server import find


def mcp(*, data_dir: DataDir = None) -> None:
    """Give an agent sandboxes, over the Model Context Protocol on standard input and output."""
    server = find(data_dir)
    os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY=server.key)
    if server.authority_file:
        os.environ["SSL_CERT_FILE"] = server.authority_file

    from keiki.client.mcp_server import make_server

    make_server().run()
