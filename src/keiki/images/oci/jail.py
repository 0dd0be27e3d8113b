"""Runs one program that sees the host's programs, read-only, and one writable folder.

A script, started as root in new mount, network and PID namespaces:

    jail.py FOLDER SOCKET_FD [ADDRESS:PORT ...] -- PROGRAM [ARGUMENT ...]

It listens on each address, which only the program can reach, and sends the sockets to its parent.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _BIND = 1, 2, 4, 8, 32, 4096
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SHARED = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ssl/certs", "/etc/pki/ca-trust")

_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    paths = map(os.fsencode, (source, target, kind))
    if _libc.mount(*paths, ctypes.c_ulong(flags), None):
        raise OSError(number := ctypes.get_errno(), os.strerror(number), target)


def _bind(source: str, target: str, flags: int) -> None:
    _mount(source, target, "", _BIND)
    _mount("", target, "", _BIND | _REMOUNT | _NOSUID | flags)


def _enter(folder: str) -> None:
    root = f"{folder}/jail"
    os.makedirs(root, exist_ok=True)
    _mount("tmpfs", root, "tmpfs", _NOSUID)
    os.chmod(root, 0o755)
    for path in filter(os.path.isdir, _SHARED):
        os.makedirs(root + path)
        _bind(path, root + path, _RDONLY | _NODEV)
    for name in ("work", "dev", "etc"):
        os.makedirs(f"{root}/{name}", exist_ok=True)
    _bind(f"{folder}/work", f"{root}/work", _NODEV | _NOEXEC)
    os.mknod(f"{root}/dev/null")
    _bind("/dev/null", f"{root}/dev/null", 0)
    with open(f"{root}/etc/hosts", "w") as hosts:
        hosts.write("127.0.0.1 localhost\n")
    _mount("", root, "", _BIND | _REMOUNT | _NOSUID | _RDONLY)
    os.chroot(root)
    os.chdir("/work")


def _listen(parent: socket.socket, addresses: list[str]) -> None:
    with socket.socket() as here:
        fcntl.ioctl(here, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    places = (address.split(":") for address in addresses)
    listeners = [socket.create_server((host, int(port))) for host, port in places]
    socket.send_fds(parent, [b"."], [listener.fileno() for listener in listeners])


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    (folder, descriptor, *addresses), program = arguments[:split], arguments[split + 1 :]
    with socket.socket(fileno=int(descriptor)) as parent:
        _listen(parent, addresses)
    _enter(folder)
    os.execv(program[0], program)


if __name__ == "__main__":
    main(sys.argv[1:])
