"""Keeps its words in POSIX shared memory, where only its pool's workers write and read them."""

import multiprocessing
from multiprocessing.shared_memory import SharedMemory

from dialogue import answer

memory = SharedMemory(create=True, size=4096)
used = multiprocessing.Value("i")
meeting = multiprocessing.Barrier(3)


def append(word):
    with used.get_lock():
        text = f"{word} ".encode()
        memory.buf[used.value : used.value + len(text)] = text
        used.value += len(text)


def read(_):
    meeting.wait()  # so that every worker takes part
    return bytes(memory.buf[: used.value]).decode()


def add(word):
    pool.apply(append, [word])
    (text,) = set(pool.map(read, range(3), chunksize=1))
    return text.split()


pool = multiprocessing.Pool(3)
answer(add)
