"""Dialling a guest's loopback."""

import socket
from collections.abc import Callable

OpenSocket = Callable[[socket.AddressFamily, socket.SocketKind], socket.socket]
"""A new non-blocking socket on the guest's network. Raises OSError if the guest is not running."""

# A server that binds `localhost` gets either one, depending on its runtime.
LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
