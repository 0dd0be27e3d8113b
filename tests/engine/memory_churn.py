"""Does seeded random things to its mappings, and says which processes have which."""

import ctypes
import json
import os
import random
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p

PAGE = 4096
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.mremap.restype = c_void_p
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int]
libc.madvise.argtypes = libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]
libc.munmap.argtypes = [c_void_p, c_size_t]
areas = []
processes = {str(os.getpid()): areas}


def write(draw, at, size):
    libc.mprotect(at, size, 3)
    ctypes.memmove(at, (draw.randbytes(4099) * (size // 4099 + 1)), size)


def add_area(draw, pages=600, *, filled=True):
    size = pages * PAGE
    areas.append((at := libc.mmap(None, size + PAGE, 3, 0x22, -1, 0), size))
    libc.munmap(at + size, PAGE)  # the gap keeps it from merging with the last one
    libc.madvise(at, size, draw.choice([0, 14]))  # huge pages
    if filled:
        write(draw, at, size)


def add_small_area(draw):
    """As V8 makes them by the hundred. One page of each is a hole."""
    add_area(draw, 64)
    libc.madvise(areas[-1][0] + draw.randrange(64) * PAGE, PAGE, 4)


def change(draw):
    if len(areas) < 4:
        add_area(draw, draw.choice([1, 5, 70, 200, 1100]), filled=draw.random() < 0.7)
        return
    start, size = area = draw.choice(areas)
    offset = draw.randrange(0, size, PAGE)
    at, part = start + offset, min(size - offset, draw.choice([1, 1, 3, 40, 1000]) * PAGE)
    match draw.randrange(12):
        case 0 | 1 | 2:
            write(draw, at, part)
        case 3:
            libc.mprotect(at, part, 3)
            ctypes.memset(at, 0, part)
        case 4:  # a write that changes nothing, or only the last byte of a page
            libc.mprotect(at, part, 3)
            ctypes.memmove(at, ctypes.string_at(at, part), part)
            ctypes.memset(at + PAGE - 1, draw.randrange(256), draw.randrange(2))
        case 5 | 6:
            libc.madvise(at, part, 4)
        case 7:
            libc.mprotect(at, part, draw.choice([0, 1, 3, 7]))
        case 8:  # new memory at an old address
            libc.mmap(at, part, 3, 0x32, -1, 0)
        case 9:
            areas.remove(area)
            libc.munmap(at, size - offset)
            areas.extend([(start, offset)] if offset else [])
        case 10:
            libc.mprotect(start, size, 3)
            if (moved := libc.mremap(start, size, size + part, 1)) != c_void_p(-1).value:
                areas[areas.index(area)] = moved, size + part
        case 11 if len(processes) < 4:
            add_child(draw)


def add_child(draw):
    """It makes a few changes of its own, which may be more children, and then waits."""
    waiting, ready = os.pipe()
    if not os.fork():
        processes[str(os.getpid())] = areas
        for _ in range(draw.randrange(5)):
            change(draw)
        os.write(ready, json.dumps(processes).encode())
        libc.pause()
    processes.update(json.loads(os.read(waiting, 65536)) | {str(os.getpid()): areas})


for line in sys.stdin:
    action, seed, count = line.split()
    draw = random.Random(seed)
    for _ in range(int(count)):
        globals()[action](draw)
    print(json.dumps(processes), flush=True)
