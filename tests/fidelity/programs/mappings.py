"""Sets up a mapping for each check. The word `check` runs them all, and uses the mappings up."""

import ctypes
import os
import signal
from ctypes import c_int, c_long, c_size_t, c_void_p

from dialogue import answer

PAGE, SIZE = 4096, 3 << 20
NONE, READ, RW, EXEC = 0, 1, 3, 4
SHARED, PRIVATE, ANONYMOUS, NORESERVE = 1, 2, 0x20, 0x4000
DONTNEED, FREE, REMOVE, DONTFORK, WIPEONFORK, GUARD = 4, 8, 9, 10, 18, 102
ZEROS = bytes(SIZE)
DATA = os.urandom(SIZE)
CHECKS = []

libc = ctypes.CDLL(None)
libc.mmap.restype = libc.mremap.restype = libc.shmat.restype = c_void_p
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int]
libc.madvise.argtypes = libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]


def filled(flags=PRIVATE | ANONYMOUS, fd=-1, advice=None, protection=RW):
    fence = libc.mmap(None, SIZE + 2 * PAGE, NONE, PRIVATE | ANONYMOUS, -1, 0)
    at = libc.mmap(fence + PAGE, SIZE, RW, flags | 0x10, fd, 0)
    ctypes.memmove(at, DATA, SIZE)
    assert advice is None or libc.madvise(at, SIZE, advice) == 0
    assert libc.mprotect(at, SIZE, protection) == 0
    return at


def read(at):
    return ctypes.string_at(at, SIZE)


def in_child(function):
    """True, False, or the negative number of the signal that ended the child."""
    if not (pid := os.fork()):
        os._exit(not function())
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code < 0 else not code


def check(at):
    return lambda function: CHECKS.append((function, at)) or function


def backing(fd):
    os.write(fd, b"f" * SIZE)
    return fd


@check(filled())
def dropped_pages_read_zero(at):
    assert read(at) == DATA
    libc.madvise(at + PAGE, PAGE, DONTNEED)
    assert read(at) == DATA[:PAGE] + bytes(PAGE) + DATA[2 * PAGE :]


@check(filled(advice=FREE))
def freed_pages_are_whole_or_zero(at):
    now = read(at)
    assert all(now[i : i + PAGE] in (DATA[i : i + PAGE], bytes(PAGE)) for i in range(0, SIZE, PAGE))


@check(filled())
def a_mapping_moves_and_grows(at):
    moved = libc.mremap(at, SIZE, 2 * SIZE, 1)
    assert (read(moved), read(moved + SIZE)) == (DATA, ZEROS)


@check(filled(protection=READ))
def read_only_stays_so_until_changed(at):
    assert in_child(lambda: ctypes.memset(at, 0, 1)) == -signal.SIGSEGV
    assert read(at) == DATA
    assert libc.mprotect(at, SIZE, RW) == 0
    ctypes.memset(at, 0, SIZE)
    assert read(at) == ZEROS


@check(filled(protection=NONE))
def inaccessible_pages_keep_their_bytes(at):
    assert in_child(lambda: read(at)) == -signal.SIGSEGV
    assert libc.mprotect(at, SIZE, READ) == 0
    assert read(at) == DATA


@check(filled(protection=RW | EXEC))
def generated_code_runs(at):
    assert read(at) == DATA
    ctypes.memmove(at, b"\xb8\x2a\0\0\0\xc3", 6)
    assert ctypes.CFUNCTYPE(c_int)(at)() == 42


@check(filled())
def a_child_gets_its_own_copy(at):
    assert in_child(lambda: read(at) == DATA and ctypes.memset(at, 0, SIZE)) is True
    assert read(at) == DATA


@check(filled(advice=WIPEONFORK))
def wipe_on_fork_is_wiped_in_a_child_only(at):
    assert in_child(lambda: read(at) == ZEROS) is True
    assert read(at) == DATA


@check(filled(advice=DONTFORK))
def dont_fork_is_missing_in_a_child_only(at):
    assert in_child(lambda: read(at)) == -signal.SIGSEGV
    assert read(at) == DATA


@check(filled(PRIVATE, backing(os.open("backing", os.O_RDWR | os.O_CREAT))))
def a_private_file_mapping_drops_back_to_the_file(at):
    assert read(at) == DATA
    libc.madvise(at, SIZE, DONTNEED)
    assert read(at) == b"f" * SIZE


PROGRAM = backing(os.open("program", os.O_RDWR | os.O_CREAT))
libc.mmap(None, PAGE, READ | EXEC, PRIVATE, PROGRAM, 0)


@check(filled(PRIVATE, PROGRAM))
def so_does_one_of_a_file_that_has_code_in_it(at):
    a_private_file_mapping_drops_back_to_the_file(at)


def shared_with_a_child(at):
    assert read(at) == DATA
    assert in_child(lambda: ctypes.memset(at, 1, SIZE)) is True
    libc.madvise(at, SIZE, DONTNEED)
    assert read(at) == b"\1" * SIZE
    assert libc.madvise(at, SIZE, REMOVE) == 0
    assert read(at) == ZEROS


@check(filled(SHARED | ANONYMOUS))
def shared_anonymous_memory(at):
    shared_with_a_child(at)


@check(filled(SHARED, backing(os.memfd_create("memory"))))
def a_memfd(at):
    shared_with_a_child(at)


@check(ctypes.memmove(libc.shmat(libc.shmget(0, SIZE, 0o600), 0, 0), DATA, SIZE))
def system_v_memory(at):
    shared_with_a_child(at)


RESERVED = libc.mmap(None, 1 << 40, RW, PRIVATE | ANONYMOUS | NORESERVE, -1, 0)


@check(ctypes.memmove(RESERVED + (1 << 39), DATA, SIZE))
def a_terabyte_reservation(at):
    assert (read(at), read(RESERVED)) == (DATA, ZEROS)


@check(ctypes.memmove(libc.mmap(None, SIZE, RW, PRIVATE | ANONYMOUS, -1, 0), DATA, SIZE))
def memory_that_a_child_inherited(at):
    os.write(CHILD_INPUT, b".")
    assert os.wait()[1] == 0
    assert read(at) == DATA


GUARDED = filled()
if libc.madvise(GUARDED + PAGE, PAGE, GUARD) == 0:  # Linux 6.13

    @check(GUARDED)
    def a_guard_page_stays(at):
        assert in_child(lambda: ctypes.string_at(at + PAGE, 1)) == -signal.SIGSEGV
        assert ctypes.string_at(at + 2 * PAGE, SIZE - 2 * PAGE) == DATA[2 * PAGE :]


def run(word):
    for function, at in CHECKS if word == "check" else ():
        function(at)
    return len(CHECKS)


waiting, CHILD_INPUT = os.pipe()
if not os.fork():
    inherited = next(at for function, at in CHECKS if "inherited" in function.__name__)
    ctypes.memset(inherited + PAGE, 0, PAGE)
    os.read(waiting, 1)
    os._exit(read(inherited) != DATA[:PAGE] + bytes(PAGE) + DATA[2 * PAGE :])
answer(run)
