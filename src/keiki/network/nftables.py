"""The `nft` program's own library, which spares a process and the wait when its socket closes."""

import ctypes

from keiki.errors import HostError

INSTALL_HINT = "Install the nftables package, and use a kernel with nftables and NAT."


class Nftables:
    """Acts on the network namespace of the thread that made it. Use it on that thread only."""

    def __init__(self) -> None:
        try:
            self._library = library = ctypes.CDLL("libnftables.so.1")
        except OSError as error:
            raise HostError(f"Cannot load nftables: {error}", hint=INSTALL_HINT) from None
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_error(self._context)

    def run(self, script: str) -> None:
        """All of it takes effect at once, or none."""
        if self._library.nft_run_cmd_from_buffer(self._context, script.encode()):
            text = self._library.nft_ctx_get_error_buffer(self._context).decode(errors="replace")
            raise HostError(f"nftables refused a rule: {text[:500].strip()}", hint=INSTALL_HINT)

    def close(self) -> None:
        self._library.nft_ctx_free(self._context)
