"""Makes OpenSSL's random generators reseed after a capture, in the source and in every copy.

OpenSSL tells a fork by a new PID, which a copy does not have, so all copies would draw the same
keys and nonces. But it also reseeds from the kernel when its seed is old, and the time of the last
seeding can be set back. From 1.1.1 on, that lies between two limits whose defaults mark it.
"""

import re
import time
from collections.abc import Iterable

import numpy as np

from keiki.engine.container import heaps
from keiki.engine.container.guest_processes import GuestProcess

# Node and Python can have it linked in.
_MAY_HAVE_IT = re.compile(r"/(?:libcrypto[^/\n]*|node|_ssl\.[^/\n]*)$", re.MULTILINE)
# The most seconds and the most draws between seedings, of the primary generator and the others.
_LIMITS = {3600: 1 << 8, 420: 1 << 16}
_EARLIEST = 1_600_000_000
_MAX_SEARCHED, _MAX_SEARCHED_IN_ALL = 64 << 20, 512 << 20
_MAX_PER_CHUNK = 256


def expire(processes: Iterable[GuestProcess]) -> None:
    """Call while they are frozen, before their memory is copied."""
    search, now = heaps.Search(_MAX_SEARCHED, _MAX_SEARCHED_IN_ALL), int(time.time())
    for process in processes:
        if not _MAY_HAVE_IT.search(process.maps):
            continue
        for address, words in search.words(process, only_heaps="/ld-musl" not in process.maps):
            for seconds, most in _LIMITS.items():
                at = np.flatnonzero(words[2:] == seconds)
                counts, seeded = words[at], words[at + 1]
                fits = (counts >> 32 == most) & (counts & 0xFFFFFFFF <= most + 1)
                for index in at[fits & (seeded >= _EARLIEST) & (seeded <= now)][:_MAX_PER_CHUNK]:
                    heaps.write(process.host_pid, address + 8 * (int(index) + 1), bytes(8))
