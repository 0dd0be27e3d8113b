"""The operator's line to a running server: a socket in the data folder, which only root can enter.

A request is one line that names a command, and the answer is one line of JSON.
"""

import json
import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keiki.cli.address import find_server
from keiki.errors import HostError

SOCKET = "control.sock"


@contextmanager
def socket_path(data_dir: Path) -> Iterator[str]:
    """Short enough for a socket's address, however long the folder's path is."""
    folder = os.open(data_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)


def ask(data_dir: Path, command: str, *, until_exit: bool = False) -> Any:
    find_server(data_dir)
    with socket.socket(socket.AF_UNIX) as line, socket_path(data_dir) as path:
        try:
            line.connect(path)
            credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            server = os.pidfd_open(struct.unpack_from("i", credentials)[0])
            line.sendall(f"{command}\n".encode())
            answer = json.loads(line.makefile("rb").readline())
        except (OSError, ValueError) as error:
            raise HostError(f"The server did not answer: {error}") from None
    if "error" in answer:
        raise HostError(answer["error"], hint=answer["hint"])
    if until_exit:
        select.select([server], [], [])
    os.close(server)
    return answer["result"]
