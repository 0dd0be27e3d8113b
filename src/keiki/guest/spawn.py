"""Starting children without copying the interpreter, and reaping them and every orphan."""

from __future__ import annotations

import _posixsubprocess
import errno
import fcntl
import os
import resource
import sys
from _struct import pack, unpack
from time import monotonic, time

from keiki.guest import libc, loop
from keiki.guest.accounts import read_small
from keiki.guest.protocol import MAX_BODY, MAX_RECORD, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from keiki.guest.accounts import Account

SIGKILL = 9
STDOUT, STDERR, TERMINAL = range(3)
_prctl, _SET_DUMPABLE = libc.function("prctl"), 4
_ROOT_IDS = 0, 0, [0]
_TIOCSCTTY, _TIOCSWINSZ, _FIONREAD = 0x540E, 0x5414, 0x541B
_PIPE_BYTES, _TERMINAL_BYTES = 64 << 10, 128 << 10
_MAX_WIDE_PIPES = 8
"""The kernel gives a user 64 MiB of pipes, and those are for the guest's own programs."""
_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)
_ALLOW_VFORK = (True,) if sys.version_info < (3, 14) else ()
_fork_exec: Any = _posixsubprocess.fork_exec

_children: dict[int, Child] = {}
_wide_pipes: set[int] = set()


class Child:
    """A session leader, and the agent's ends of its standard streams."""

    def __init__(self, pid: int, input_fd: int | None, outputs: dict[int, int]) -> None:
        self.pid = pid
        self.input_fd = input_fd
        self.outputs = outputs
        """Each descriptor that is still open, with its channel."""
        self.on_output: Callable[[int, bytes], None] | None = None
        """Gets a channel and bytes, which are empty when the channel ends."""
        self.on_exit: Callable[[], None] | None = None
        self.started = monotonic()
        self._ended: tuple[int, resource.struct_rusage, float] | None = None
        self._killed = False
        self._reading = False
        _children[pid] = self

    @property
    def running(self) -> bool:
        return self._ended is None

    def signal(self, number: int, group: bool = True) -> None:
        if self.running:
            os.kill(-self.pid if group else self.pid, number)
            self._killed |= number == SIGKILL

    def kill_leftovers(self) -> None:
        """For `on_exit` only: later, the PID may be another group's."""
        try:  # noqa: SIM105
            os.killpg(self.pid, SIGKILL)
        except ProcessLookupError:
            pass

    def read_output(self, wanted: bool) -> None:
        """While this is off, the pipes fill and the child blocks."""
        if wanted != self._reading:
            self._reading = wanted
            for fd in self.outputs:
                loop.on_readable(fd, self._reader(fd) if wanted else None)

    def widen_if_full(self, channel: int, size: int) -> None:
        """After a read of `size` bytes. A flood through a wider pipe takes fewer turns."""
        if size != _PIPE_BYTES or len(_wide_pipes) >= _MAX_WIDE_PIPES:
            return
        for fd, its_channel in self.outputs.items():
            if its_channel == channel and fd not in _wide_pipes:
                _wide_pipes.add(fd)
                try:  # noqa: SIM105
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, MAX_BODY)
                except OSError:
                    pass

    def drain(self) -> None:
        """Take all that has been written so far, wanted or not."""
        for fd, channel in list(self.outputs.items()):
            # A terminal counts only part of what it holds.
            left = _TERMINAL_BYTES if channel == TERMINAL else _unread(fd)
            # One more read finds the end, if the last writer has gone.
            while left >= 0 and (size := self._read(fd)):
                left -= size

    def _reader(self, fd: int) -> Callable[[], int]:
        return lambda: self._read(fd)

    def _read(self, fd: int) -> int:
        channel = self.outputs[fd]
        try:
            data = os.read(fd, MAX_RECORD)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal's end is EIO.
            data = b""
        if not data:
            loop.on_readable(fd, None)
            del self.outputs[fd]
            _wide_pipes.discard(fd)
            os.close(fd)
        if self.on_output:
            self.on_output(channel, data)
        return len(data)

    def result(self, timed_out: bool = False) -> dict[str, Any]:
        assert self._ended is not None
        status, usage, ended = self._ended
        signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
        from_elsewhere = signal == SIGKILL and not self._killed
        return {
            "code": -1 if signal else os.WEXITSTATUS(status),
            "signal": signal,
            "timed_out": timed_out and signal == SIGKILL,
            "killed_at": time() - (monotonic() - ended) if from_elsewhere else None,
            "duration_ms": int((ended - self.started) * 1000),
            "usage": {
                "cpu_user_ms": int(usage.ru_utime * 1000),
                "cpu_sys_ms": int(usage.ru_stime * 1000),
                "peak_memory_bytes": usage.ru_maxrss << 10,
                "page_faults_major": usage.ru_majflt,
                "context_switches_involuntary": usage.ru_nivcsw,
                "io_read_bytes": usage.ru_inblock * 512,
                "io_write_bytes": usage.ru_oublock * 512,
            },
        }


def _unread(fd: int) -> int:
    return int(unpack("i", fcntl.ioctl(fd, _FIONREAD, bytes(4)))[0])


def reap() -> bool:
    """Collect one dead child or orphan, if there is one."""
    try:
        pid, status, usage = os.wait4(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    if child := _children.pop(pid, None):
        child._ended = status, usage, monotonic()
        if child.on_exit:
            child.on_exit()
    return pid != 0


def resize(fd: int, cols: int, rows: int) -> None:
    if not (0 <= cols <= 0xFFFF and 0 <= rows <= 0xFFFF):
        raise Refusal("invalid", "A terminal has at most 65535 columns and rows")
    fcntl.ioctl(fd, _TIOCSWINSZ, pack("HHHH", rows, cols, 0, 0))


def spawn(
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    account: Account,
    *,
    stdin: bool = False,
    terminal: dict[str, int] | None = None,
    capture: bool = True,
) -> Child:
    if not argv or not argv[0]:
        raise Refusal("start", "The command is empty")
    for name in env:
        if not name or "=" in name:
            raise Refusal("start", f"'{name}' cannot be the name of an environment variable")
    if any("\0" in text for text in (*argv, *env, *env.values())):
        raise Refusal("start", "A command and its environment cannot hold a NUL character")
    ours: list[int] = []
    theirs: list[int] = []

    def pipe(our_end: int) -> tuple[int, int]:
        ends = os.pipe()
        ours.append(ends[our_end])
        theirs.append(ends[1 - our_end])
        return ours[-1], theirs[-1]

    stdio = [-1, -1, -1]  # The agent's own are /dev/null.
    input_fd, outputs = None, {}
    ids = account.uid, account.gid, account.group_ids()
    as_other = ids != _ROOT_IDS
    try:
        # Python uses vfork only if the child changes no ID, so the agent wears the user's IDs
        # meanwhile. The pipes and the terminal become the user's too, so /dev/stdout opens.
        if as_other:
            _become(*ids)
        if terminal:
            master, slave = os.openpty()
            ours.append(master)
            theirs.append(slave)
            resize(master, **terminal)
            ours.append(input_fd := os.dup(master))
            stdio, outputs = [slave] * 3, {master: TERMINAL}
        elif capture:
            if stdin:
                input_fd, stdio[0] = pipe(1)
            for channel in (STDOUT, STDERR):
                fd, stdio[1 + channel] = pipe(0)
                outputs[fd] = channel
        pid = _execute(argv, env, cwd, stdio, terminal is not None)
    except BaseException as error:
        theirs += ours
        if isinstance(error, OSError):
            raise _start_failure(argv[0], cwd, error) from None
        raise
    finally:
        if as_other:
            become_root()
        for fd in theirs:
            os.close(fd)
    _expose_to_oom_killer(pid)
    for fd in ours:
        os.set_blocking(fd, False)
    return Child(pid, input_fd, outputs)


def become_root() -> None:
    _become(*_ROOT_IDS)
    _prctl(_SET_DUMPABLE, 1)  # A change of IDs clears it, and CRIU needs it of PID 1.


def _become(uid: int, gid: int, groups: list[int]) -> None:
    """The saved IDs stay root's, which is the way back. A child loses them when it executes."""
    os.setresuid(0, 0, 0)
    os.setgroups(groups)
    os.setresgid(gid, gid, 0)
    os.setresuid(uid, uid, 0)


def _take_terminal() -> None:
    fcntl.ioctl(0, _TIOCSCTTY, 0)


def _execute(
    argv: list[str], env: dict[str, str], cwd: str, stdio: list[int], terminal: bool
) -> int:
    folders = [""] if "/" in argv[0] else env.get("PATH", "").split(":")
    programs = [os.path.join(folder, argv[0]).encode() for folder in folders]
    variables = [f"{name}={value}".encode() for name, value in env.items()]
    failures, report = os.pipe()
    try:
        try:
            os.chdir(cwd)
            pid: int = _fork_exec(
                *(argv, programs, True, (report,), None, variables),
                *(stdio[0], -1, -1, stdio[1], -1, stdio[2], failures, report),
                *(True, True, -1),  # Restore signals, start a session, join no group.
                *(None, None, None, -1, _take_terminal if terminal else None, *_ALLOW_VFORK),
            )
        finally:
            os.close(report)
            os.chdir("/")
        failure = os.read(failures, 256)
    finally:
        os.close(failures)
    if failure:
        number = int(failure.split(b":")[1], 16)
        raise OSError(number, os.strerror(number))
    return pid


def _start_failure(program: str, cwd: str, error: OSError) -> Refusal:
    if error.errno in _EXHAUSTED:
        reason = "the sandbox is at its limit of processes, memory, terminals or open files"
        return Refusal("limit", f"Cannot start '{program}': {reason} ({error.strerror})")
    if error.filename == cwd:
        return Refusal("start", f"Cannot start in the folder '{cwd}': {error.strerror}")
    return Refusal("start", f"Cannot start '{program}': {error.strerror}")


def _expose_to_oom_killer(leader: int) -> None:
    """Make the kernel pick any command before the agent.

    Raising the agent's own score for the child to inherit would put it first in line just when a
    start uses the last page. So it is done afterwards, also for what the child has forked by then.
    """
    pids = [leader]
    for pid in pids:
        try:
            fd = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
            try:
                os.write(fd, b"1000")
            finally:
                os.close(fd)
        except OSError:
            continue
        if len(pids) < 256:
            pids += map(int, read_small(f"/proc/{pid}/task/{pid}/children").split())
