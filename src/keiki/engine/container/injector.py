"""A program that makes guest processes open a userfaultfd, and hands each to the daemon.

Only a process itself can open one for its memory. This one stops the whole guest, so that no guest
code ever sees the descriptor, and has one waiting thread of each target make the two calls. It is
a process of its own so that the daemon's death cannot catch a thread with borrowed registers.

Arguments: the group's cgroup.procs, then the targets. Standard input is the daemon's socket.
It imports little, since the capture waits for it.
"""

import _socket
import ctypes
import os
import struct
import sys
from _signal import alarm  # type: ignore[import-not-found]

_PEEK, _CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _DETACH, _TO_SYSCALL = 1, 7, 12, 13, 17, 24
_SET_OPTIONS, _SEIZE, _INTERRUPT, _GET_MASK, _SET_MASK = 0x4200, 0x4206, 0x4207, 0x420A, 0x420B
_MARK_SYSCALLS, _SUSPEND_SECCOMP = 0x1, 0x200000
_ALL_CHILDREN = 0x40000000
_INTERRUPTED, _AT_SYSCALL = 0x80057F, 0x857F
_RAX, _RDI, _ORIGINAL_RAX, _RIP = 10, 14, 15, 16
_SYSCALL_INSTRUCTION = 0x050F
_CLOSE, _USERFAULTFD, _PIDFD_GETFD = 3, 323, 438
_USER_MODE_ONLY = 1
_STOP_WITHIN_SECONDS, _FINISH_WITHIN_SECONDS = 1, 20

_Registers = ctypes.c_long * 27
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.restype = ctypes.c_long


def _ptrace(request: int, tid: int, address: int = 0, data: object = 0) -> int:
    ctypes.set_errno(0)
    value = ctypes.c_long(data) if isinstance(data, int) else data
    result: int = _libc.ptrace(request, tid, ctypes.c_long(address), value)
    if code := ctypes.get_errno():
        raise OSError(code, os.strerror(code))
    return result


def _stop_all(members: str, stops: dict[int, int]) -> None:
    """Fills `stops` with each thread's wait status."""
    while True:
        with open(members) as file:
            pids = file.read().split()
        threads = {int(tid) for pid in pids for tid in os.listdir(f"/proc/{pid}/task")}
        if not (running := threads - stops.keys()):
            return
        for tid in running:
            _ptrace(_SEIZE, tid)
            _ptrace(_INTERRUPT, tid)
        for tid in running:
            stops[tid] = os.waitpid(tid, _ALL_CHILDREN)[1]


def _call(tid: int, saved: "ctypes.Array[ctypes.c_long]", number: int, argument: int) -> int:
    registers = _Registers(*saved)
    registers[_RAX], registers[_RDI], registers[_ORIGINAL_RAX] = number, argument, -1
    registers[_RIP] -= 2
    _ptrace(_SET_REGISTERS, tid, 0, registers)
    for _ in "in", "out":
        _ptrace(_TO_SYSCALL, tid)
        if os.waitpid(tid, _ALL_CHILDREN)[1] != _AT_SYSCALL:
            raise InterruptedError
    _ptrace(_GET_REGISTERS, tid, 0, registers)
    return int(registers[_RAX])


def _open_in(pid: int, stops: dict[int, int]) -> int:
    """Negative if no thread is in a system call, whose instruction is the one to reuse."""
    saved = _Registers()
    for tid in map(int, os.listdir(f"/proc/{pid}/task")):
        if stops[tid] == _INTERRUPTED:
            _ptrace(_GET_REGISTERS, tid, 0, saved)
            calling = saved[_ORIGINAL_RAX] >= 0
            if calling and _ptrace(_PEEK, tid, saved[_RIP] - 2) & 0xFFFF == _SYSCALL_INSTRUCTION:
                break
    else:
        return -1
    process, mask = os.pidfd_open(pid), ctypes.c_long()
    _ptrace(_SET_OPTIONS, tid, 0, _MARK_SYSCALLS | _SUSPEND_SECCOMP)
    _ptrace(_GET_MASK, tid, 8, ctypes.byref(mask))
    _ptrace(_SET_MASK, tid, 8, ctypes.byref(ctypes.c_long(-1)))
    try:
        if (theirs := _call(tid, saved, _USERFAULTFD, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
            return theirs
        ours: int = _libc.syscall(_PIDFD_GETFD, process, theirs, 0)
        _call(tid, saved, _CLOSE, theirs)
        return ours
    finally:
        _ptrace(_SET_OPTIONS, tid)
        _ptrace(_SET_REGISTERS, tid, 0, saved)
        _ptrace(_SET_MASK, tid, 8, ctypes.byref(mask))
        # The kernel restarts the interrupted call only on the way out of a stop of this kind.
        _ptrace(_INTERRUPT, tid)
        _ptrace(_CONTINUE, tid)
        stops[tid] = os.waitpid(tid, _ALL_CHILDREN)[1]


def main(members: str, targets: list[int]) -> None:
    daemon = _socket.socket(fileno=0)
    stops: dict[int, int] = {}
    try:
        alarm(_STOP_WITHIN_SECONDS)
        _stop_all(members, stops)
        # A main thread that is killed meanwhile is never reported, and would hold the guest's end.
        alarm(_FINISH_WITHIN_SECONDS)
        for pid in targets:
            if pid in stops and (fd := _open_in(pid, stops)) >= 0:
                rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", fd)
                daemon.sendmsg([b"%d" % pid], [rights])
    finally:
        for tid, status in stops.items():
            # A thread that stopped on its way to a signal must still get that signal.
            signal = os.WSTOPSIG(status) if status >> 16 == 0 else 0
            _libc.ptrace(_DETACH, tid, None, ctypes.c_long(signal))


if __name__ == "__main__":
    main(sys.argv[1], [int(pid) for pid in sys.argv[2:]])
