"""Large shared memory of each kind, held with a child. Each word is written to all of them."""

# ruff: noqa: SIM115

import ctypes
import fcntl
import mmap
import os
import tempfile

from dialogue import answer

SIZE, HOLE, WORDS = 13 << 20, 2 << 20, 4096
DATA = os.urandom(1 << 20) * 9
MEMFD = os.memfd_create("a/b")
SEALED = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
DELETED = tempfile.TemporaryFile()
for fd in MEMFD, SEALED, DELETED.fileno():
    os.ftruncate(fd, SIZE + 5)
    os.lseek(fd, 7, os.SEEK_SET)
fcntl.fcntl(SEALED, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
READER = os.open(f"/proc/self/fd/{MEMFD}", os.O_RDONLY)
MAPS = [mmap.mmap(fd, SIZE) for fd in (-1, MEMFD, SEALED, DELETED.fileno())]
for memory in MAPS:
    memory[HOLE : HOLE + len(DATA)] = DATA
# Split in three, so that two parts have an offset.
address = ctypes.addressof(ctypes.c_char.from_buffer(MAPS[0]))
ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + HOLE), 4096, mmap.PROT_READ)
ROOT = sorted(os.listdir("/"))


def words(memory):
    return memory[:WORDS].rstrip(b"\0")


def add(word):
    print(word, file=to_child, flush=True)
    from_child.readline()
    for memory in MAPS:
        assert words(memory) == words(MAPS[0])
        assert memory[WORDS:] == bytes(HOLE - WORDS) + DATA + bytes(SIZE - HOLE - len(DATA))
        memory[-4096:] = b"x" * 4096
        memory.madvise(mmap.MADV_REMOVE, SIZE - 4096, 4096)
    for fd in MEMFD, SEALED, DELETED.fileno():
        status = os.fstat(fd)
        assert (status.st_size, status.st_nlink, status.st_uid) == (SIZE + 5, 0, os.getuid())
        assert os.lseek(fd, 0, os.SEEK_CUR) == 7
    assert os.pread(READER, WORDS, 0) == MAPS[0][:WORDS]
    assert fcntl.fcntl(SEALED, fcntl.F_GET_SEALS) == fcntl.F_SEAL_SHRINK
    assert sorted(os.listdir("/")) == ROOT
    return words(MAPS[0]).decode().split()


down, up = os.pipe(), os.pipe()
if not os.fork():
    for line in open(down[0], "rb"):
        for memory in MAPS:
            memory.seek(len(words(memory)))
            memory.write(line)
        os.write(up[1], b"\n")
to_child, from_child = open(down[1], "w"), open(up[0])
answer(add)
