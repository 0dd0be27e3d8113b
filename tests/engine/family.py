"""Processes with heaps of their own, in each kind of place that a process tree has."""

import ctypes
import json
import mmap
import os
import signal
import sys

HEAP, PAGE = 8 << 20, 4096
reports, report = os.pipe()

# Being a file's, this is no region: CRIU itself shares it between parent and child.
with open("/inherited", "w+b") as file:
    file.truncate(64 * PAGE)
    inherited = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
inherited.write(os.urandom(64 * PAGE))


def address(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def start(*steps):
    if os.fork():
        return
    for step in steps:
        step()
    heap = mmap.mmap(-1, HEAP, mmap.MAP_PRIVATE)
    heap.write(os.urandom(HEAP))
    os.write(report, json.dumps([os.getpid(), address(heap)]).encode() + b"\n")
    signal.pause()


def leave_orphan():
    if os.fork():
        os._exit(0)
    while os.getppid() != 1:
        os.sched_yield()


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
start(lambda: start(start))
start(os.setsid, leave_orphan, start)
start(os.setsid, lambda: start(leave_orphan, start))
with open(reports) as lines:
    heaps = [json.loads(lines.readline()) for _ in range(8)]
for _ in sys.stdin:
    print(json.dumps([address(inherited), heaps]), flush=True)
