"""Carries what is unread in a terminal, in both directions.

Nothing can peek at it, so it is read, put back, and put into each copy. CRIU would do that through
the line discipline, which echoes and translates it again, so zygote.c keeps it from trying.
"""

import fcntl
import os
import select
import termios
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ConfigDict

from keiki.engine.container import guest_processes, linux
from keiki.engine.container.criu_messages import read_image
from keiki.engine.container.guest_processes import GuestProcess, borrowed

_MASTERS = "/dev/pts/ptmx", "/dev/ptmx"
_GET_INDEX, _GET_PACKET_MODE, _OPEN_PEER = 0x80045430, 0x80045438, 0x5441
_INPUT, _OUTPUT, _LOCAL, _CHARACTERS = 0, 1, 3, 6
_LINE_BUFFER = 4095
_MAX_QUEUED = 128 << 10
# The sizes of write that fill the line buffer, and then the kernel's others with no waste.
_BEST_PACKED, _LARGEST_BUFFER = (1023, *[1024] * 19), 1792
_TRIES = 20


@dataclass
class Queued:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    pid: int
    master: int
    output: bytes
    typed: bytes
    """The part of the input that was already echoed and edited."""
    waiting: bytes


def collect(images: Path, processes: Iterable[GuestProcess]) -> list[Queued]:
    """Includes each terminal whose program has closed it, since CRIU forgets that too."""
    if not (listed := images / "tty-info.img").exists():
        return []
    (images / "tty-data.img").unlink(missing_ok=True)  # from a CRIU without the library
    ids = {info.id for info in read_image(listed, "TerminalInfo")[1]}
    found, seen = [], set()
    for process in processes:
        for number, link in guest_processes.descriptors(process.host_pid):
            if link not in _MASTERS:
                continue
            with borrowed(process.host_pid, number) as master, suppress(OSError, termios.error):
                index, closed = linux.ask(master, _GET_INDEX), _events(master) & select.POLLHUP
                # To open and close the other end of a new terminal would end it.
                if index not in seen and (closed or 2 * index in ids):
                    seen.add(index)
                    with _peer(master) as peer:
                        queued = Queued(process.pid, number, *_take(master, peer))
                        _give(master, peer, queued)
                    if closed or queued.output or queued.typed:
                        found.append(queued)
    return found


def refill(host_pid: int, queued: Queued) -> None:
    with borrowed(host_pid, queued.master) as master, _peer(master) as peer:
        _give(master, peer, queued)


def _take(master: int, peer: int) -> tuple[bytes, bytes, bytes]:
    _events(peer)  # lets the kernel finish echoing
    output = _drain(master, status_size=linux.ask(master, _GET_PACKET_MODE))
    with _inert(peer, in_lines=False):
        typed = _drain(peer)
    return output, typed[:_LINE_BUFFER], typed[_LINE_BUFFER:]


def _give(master: int, peer: int, queued: Queued) -> None:
    if queued.output or queued.typed:
        settings = termios.tcgetattr(peer)
        in_lines = bool(settings[_LOCAL] & termios.ICANON)
        # Among lines, the kernel keeps Ctrl-D as a zero.
        zero = settings[_CHARACTERS][termios.VEOF] if in_lines else b"\0"
        with _inert(peer, in_lines=in_lines):
            for action in termios.TCOOFF, termios.TCOON:  # after Ctrl-S, it would take nothing
                termios.tcflow(peer, action)
            _write(peer, queued.output)
            for byte in queued.typed.replace(b"\0", zero):
                fcntl.ioctl(peer, termios.TIOCSTI, bytes([byte]))  # a write would be seen later
    if queued.waiting:
        blocking = os.get_blocking(master)
        os.set_blocking(master, False)
        try:
            _write(master, queued.waiting)
        finally:
            os.set_blocking(master, blocking)


@contextmanager
def _peer(master: int) -> Iterator[int]:
    peer = fcntl.ioctl(master, _OPEN_PEER, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield peer
    finally:
        os.close(peer)


@contextmanager
def _inert(peer: int, *, in_lines: bool) -> Iterator[None]:
    """The terminal echoes, translates and signals nothing."""
    settings, inert = termios.tcgetattr(peer), termios.tcgetattr(peer)
    inert[_INPUT], inert[_OUTPUT], inert[_LOCAL] = 0, 0, termios.ICANON if in_lines else 0
    inert[_CHARACTERS][termios.VMIN], inert[_CHARACTERS][termios.VTIME] = 1, 0
    termios.tcsetattr(peer, termios.TCSANOW, inert)
    try:
        yield
    finally:
        termios.tcsetattr(peer, termios.TCSANOW, settings)


def _drain(fd: int, status_size: int = 0) -> bytes:
    data = b""
    while _events(fd) & select.POLLIN and len(data) < _MAX_QUEUED:
        if not (read := os.read(fd, _MAX_QUEUED)):
            break
        data += read[status_size:]
    return data


def _write(fd: int, data: bytes) -> None:
    tries, sizes = _TRIES, list(_BEST_PACKED)
    while data and tries:
        try:
            data = data[os.write(fd, data[: sizes[0] if sizes else _LARGEST_BUFFER]) :]
            del sizes[:1]
        except BlockingIOError:  # room comes as the kernel moves bytes on to the reader's side
            tries -= 1
            time.sleep(0.002)


def _events(fd: int) -> int:
    (poll := select.poll()).register(fd, select.POLLIN)
    return sum(events for _, events in poll.poll(0))
