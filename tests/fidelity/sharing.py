"""How much of a copy's memory is the very pages that a sibling has."""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

PAGE = 4096
PRESENT, FILE, FRAME = 1 << 63, 1 << 61, (1 << 55) - 1
MAPPING = re.compile(r"^(\w+)-(\w+) (\S+) \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)


def resident_frames(box, program):
    """For each kind of mapping, the frames that the processes named `program` have in memory."""
    found = {}
    for pid in box.machine.berth.cgroup.pids():
        try:
            if Path(f"/proc/{pid}/comm").read_text().strip() != program:
                continue
        except (FileNotFoundError, ProcessLookupError):  # CRIU, which is just leaving
            continue
        with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
            for start, end, mode, name, rss in MAPPING.findall(
                Path(f"/proc/{pid}/smaps").read_text()
            ):
                if rss == "0":
                    continue
                first, last = int(start, 16) // PAGE, int(end, 16) // PAGE
                data = os.pread(pagemap.fileno(), (last - first) * 8, first * 8)
                entries = np.frombuffer(data, np.uint64)
                entries = entries[(entries & PRESENT) != 0]
                if mode.endswith("s"):
                    kind = "shared mappings"
                else:
                    entries = entries[(entries & FILE) == 0]
                    kind = "written pages of files" if name.startswith("/") else "anonymous"
                found.setdefault(kind, set()).update((entries & FRAME).tolist())
    return found


def measure(copy, sibling, program):
    """The pages that `program` has in `copy`, and those of them that are its own, by kind.

    Clean pages of files are left out: any two containers share those.
    """
    theirs = set().union(*resident_frames(sibling, program).values())
    ours = resident_frames(copy, program)
    total = Counter({kind: len(frames) for kind, frames in ours.items()})
    return total, Counter({kind: len(frames - theirs) for kind, frames in ours.items()})
