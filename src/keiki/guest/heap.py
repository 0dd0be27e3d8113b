"""Keeps the C heap warm during a transfer, and small in a snapshot."""

from keiki.guest import libc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_trim = libc.function("malloc_trim")


def keep_freed_chunks() -> None:
    """By default each chunk's pages go back to the kernel, and are faulted in for the next."""
    mallopt = libc.function("mallopt")
    mallopt(_MMAP_THRESHOLD, 2 << 20)
    mallopt(_TRIM_THRESHOLD, 4 << 20)


def release_free_pages() -> None:
    _trim(None)  # A size_t of 0.
