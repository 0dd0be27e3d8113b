"""System calls that the standard library lacks. All of the engine's ctypes are here."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PAGE = 4096
HUGE_PAGE = 2 << 20

CLONE_NEWTIME = 0x80
CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000

PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_SECUREBITS = 28
SECBIT_NO_SETUID_FIXUP = 0x4

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_MNT_DETACH = 2
_FICLONERANGE = 0x4020940D
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS, _FS_SYNC_FL = 0x80086601, 0x40086602, 0x8
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_PIDFD_GETFD, _SYS_MOUNT_SETATTR = 428, 429, 438, 442
_SYS_QUOTACTL_FD = 443
_NAMESPACE_NAMES = {CLONE_NEWNS: "mnt", CLONE_NEWNET: "net", CLONE_NEWUTS: "uts"}

_libc = ctypes.CDLL(None, use_errno=True)
_Argument = int | str | bytes | Path | None | ctypes.Array[ctypes.c_char]


def _call(function: str, *arguments: _Argument) -> int:
    converted = [
        ctypes.c_long(a)
        if isinstance(a, int)
        else os.fsencode(a)
        if isinstance(a, str | Path)
        else a
        for a in arguments
    ]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        code = ctypes.get_errno()
        paths = " ".join(str(a) for a in arguments if isinstance(a, str | Path))
        raise OSError(code, os.strerror(code), f"{function} {paths}".strip())
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int, kind: int) -> None:
    _call("setns", fd, kind)


def open_namespace(kind: int) -> int:
    """The calling thread's namespace of that kind."""
    return os.open(f"/proc/thread-self/ns/{_NAMESPACE_NAMES[kind]}", os.O_RDONLY)


@contextmanager
def entered(fd: int, kind: int) -> Iterator[None]:
    """Run the calling thread in the namespace of `fd`, a namespace or a pidfd.

    Enter a mount namespace on a worker thread only, and import nothing while there.
    """
    if kind == CLONE_NEWNS:
        unshare(CLONE_FS)  # Every time: a thread that this one has started shares it again.
    home = open_namespace(kind)
    try:
        setns(fd, kind)
        try:
            yield
        finally:
            setns(home, kind)
    finally:
        os.close(home)


def mount(
    source: str | Path | None,
    target: str | Path,
    kind: str | None = None,
    flags: int = 0,
    options: str | None = None,
) -> None:
    _call("mount", source, target, kind, flags, options)


def bind(source: str | Path, target: str | Path, flags: int = 0) -> None:
    mount(source, target, flags=MS_BIND)
    if flags:
        mount(None, target, flags=MS_BIND | MS_REMOUNT | flags)


def unmount(target: str | Path) -> None:
    _call("umount2", target, _MNT_DETACH)


def change_root(root: str | Path) -> None:
    """Make the mount at `root` the root of this mount namespace, and drop all that is outside."""
    os.chdir(root)
    _call("pivot_root", ".", ".")
    unmount(".")
    os.chdir("/")


def idmapped_tree(path: Path, user_namespace: int) -> int:
    """A detached mount of `path` that shifts file owners by the namespace's ID map."""
    clone, idmap = 0x1, 0x100000
    tree = _call("syscall", _SYS_OPEN_TREE, _AT_FDCWD, path, clone | os.O_CLOEXEC)
    attributes = struct.pack("4Q", idmap, 0, MS_PRIVATE, user_namespace)
    try:
        _call("syscall", _SYS_MOUNT_SETATTR, tree, "", _AT_EMPTY_PATH, attributes, len(attributes))
    except OSError:
        os.close(tree)
        raise
    return tree


def attach_tree(tree: int, target: str) -> None:
    from_empty_path = 0x4
    _call("syscall", _SYS_MOVE_MOUNT, tree, "", _AT_FDCWD, target, from_empty_path)


def prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def take_descriptor(pidfd: int, fd: int) -> int:
    return _call("syscall", _SYS_PIDFD_GETFD, pidfd, fd, 0)


def control_quota(fd: int, command: int, identifier: int, request: bytes) -> bytes:
    """`request`, as the quota system of `fd`'s file system leaves it."""
    buffer = ctypes.create_string_buffer(request, len(request))
    _call("syscall", _SYS_QUOTACTL_FD, fd, command, identifier, buffer)
    return buffer.raw


def add_watch(inotify: int, path: str, mask: int) -> int:
    return _call("inotify_add_watch", inotify, path, mask)


def remove_watch(inotify: int, watch: int) -> None:
    _call("inotify_rm_watch", inotify, watch)


def folder_entries(fd: int) -> Iterator[tuple[bytes, int]]:
    """Each name from the descriptor's position on, and the position that follows it."""
    buffer = ctypes.create_string_buffer(1 << 16)
    while size := _call("getdents64", fd, buffer, len(buffer)):
        data, at = ctypes.string_at(buffer, size), 0
        while at < size:
            following, length = struct.unpack_from("8xqH", data, at)
            yield data[at + 19 : data.index(0, at + 19)], following
            at += length


def sync_file_system(path: Path) -> None:
    with opened(path, os.O_RDONLY) as fd:
        _call("syncfs", fd)


def reflink(source: int, target: int, start: int = 0, length: int = 0, to: int = 0) -> None:
    """Share blocks between two files. A length of 0 means to the end."""
    fcntl.ioctl(target, _FICLONERANGE, struct.pack("qQQQ", source, start, length, to))


def ask(fd: int, request: int) -> int:
    """An ioctl that answers with one number."""
    return int(struct.unpack("I", fcntl.ioctl(fd, request, bytes(4)))[0])


def write_through(folder: Path) -> None:
    """As `chattr +S`: a write to a new file in it waits for the disk, where XFS is beneath."""
    with opened(folder, os.O_RDONLY) as fd:
        fcntl.ioctl(fd, _FS_IOC_SETFLAGS, struct.pack("I", ask(fd, _FS_IOC_GETFLAGS) | _FS_SYNC_FL))


def file_handle(fd: int) -> tuple[int, bytes]:
    """The type and bytes that name an inode for as long as it exists."""
    room = 128
    handle = ctypes.create_string_buffer(struct.pack("Ii", room, 0), 8 + room)
    _call("name_to_handle_at", fd, "", handle, ctypes.create_string_buffer(8), _AT_EMPTY_PATH)
    size, kind = struct.unpack_from("Ii", handle)
    return kind, handle.raw[8 : 8 + size]


def open_handle(mount_fd: int, kind: int, handle: bytes, flags: int) -> int:
    packed = struct.pack("Ii", len(handle), kind) + handle
    return _call("open_by_handle_at", mount_fd, packed, flags | os.O_CLOEXEC)


def open_in_root(root: int, path: str, flags: int) -> int:
    """As if `root` were the root: no link or `..` leads out of it, or into another mount."""
    openat2, no_crossing, no_magic_links, in_root = 437, 0x1, 0x2, 0x10
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, no_crossing | no_magic_links | in_root)
    return _call("syscall", openat2, root, path, how, len(how))


def link_descriptor(fd: int, folder: int, name: str) -> None:
    _call("linkat", fd, "", folder, name, _AT_EMPTY_PATH)


@contextmanager
def opened(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    fd = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)


def read_text(path: str) -> str:
    """A small kernel file, in a third of the time that a buffered read takes."""
    with opened(path, os.O_RDONLY) as fd:
        return b"".join(iter(lambda: os.read(fd, 65536), b"")).decode(errors="replace")


def write_text(path: str, text: str) -> None:
    with opened(path, os.O_WRONLY) as fd:
        os.write(fd, text.encode())


def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id").strip()
