"""Threads keep changing a large heap, and a small table says what each page should hold."""

import ctypes
import json
import mmap
import os
import random
import sys
import threading
import time
from ctypes import c_int, c_long, c_size_t, c_void_p

PAGE, PAGES = 4096, 40_000
SIZE = PAGE * PAGES
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.mremap.restype = c_void_p
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
libc.read.argtypes = [c_int, c_void_p, c_size_t]

table = mmap.mmap(-1, PAGES)  # shared memory, which CRIU alone carries
heap, spare = (libc.mmap(None, SIZE + PAGE, 0, 0x22, -1, 0) for _ in range(2))
libc.mmap(heap, SIZE, 3, 0x32, -1, 0)
ctypes.memset(heap, 1, SIZE)
table[:] = b"\1" * PAGES
lock = threading.Lock()
reading, writing = os.pipe()


def change(draw):
    first = draw.randrange(PAGES)
    count, value = min(PAGES - first, draw.choice([1, 1, 8])), draw.randrange(256)
    at, size = heap + first * PAGE, count * PAGE
    match draw.randrange(4):
        case 0:
            libc.madvise(at, size, 4)
            value = 0
        case 1:  # the kernel writes
            os.write(writing, bytes([value]) * size)
            libc.read(reading, at, size)
        case _:
            ctypes.memset(at, value, size)
    table[first : first + count] = bytes([value]) * count


def keep_changing(seed):
    draw = random.Random(seed)
    while True:
        with lock:
            change(draw)
        time.sleep(0.001)


for seed in range(3):
    threading.Thread(target=keep_changing, args=[seed], daemon=True).start()
for line in sys.stdin:
    with lock:
        if line.strip() == "move":
            assert libc.mremap(heap, SIZE, SIZE, 3, spare) == spare
            heap, spare = spare, libc.mmap(heap, SIZE, 0, 0x32, -1, 0)
        elif line.strip() == "replace":
            libc.mmap(heap, SIZE, 3, 0x32, -1, 0)
            ctypes.memset(heap, 2, SIZE)
            table[:] = b"\2" * PAGES
        pages = [bytes([value]) * PAGE for value in range(256)]
        wrong = [
            n for n in range(PAGES) if ctypes.string_at(heap + n * PAGE, PAGE) != pages[table[n]]
        ]
    print(json.dumps(wrong), flush=True)
