"""`keiki cp`. A file goes through the files API, and a folder through the guest's `tar`."""

import os
import posixpath
import re
import stat
import sys
import tarfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from keiki.cli.shell import archives, text
from keiki.cli.shell.guest import Guest, Process
from keiki.cli.shell.options import AsJson, DataDir, User
from keiki.cli.shell.progress import Progress
from keiki.cli.shell.server import RefusedError, find
from keiki.errors import InvalidError, KeikiError

_REMOTE = re.compile(r"([a-z0-9]{8,64}):(.*)", re.DOTALL)
_RAW = "application/octet-stream"
_CHUNK_BYTES = 1 << 20
_MAX_COMPLAINT_BYTES = 4096

Place = Annotated[str, Parameter(help="A local path, or ID:PATH in a sandbox.")]


def cp(
    source: Place,
    target: Place,
    /,
    *,
    user: User = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Copy a file or a folder into or out of a sandbox, as `cp -r` would."""
    outward, inward = _REMOTE.fullmatch(source), _REMOTE.fullmatch(target)
    remote = outward or inward
    if remote is None or (outward and inward):
        hint = "Write a sandbox's path as ID:PATH, and a local one with a colon as ./PATH."
        raise InvalidError("Exactly one of the two paths must be in a sandbox.", hint=hint)
    guest = Guest(find(data_dir), remote[1], user)
    with Progress("Copying") as progress:
        if outward:
            written = _download(guest, remote[2] or ".", target, progress)
        else:
            written = _upload(guest, source, remote[2] or ".", progress)
    text.print_result({"path": written}, "", as_json)


def _stat(guest: Guest, path: str) -> Any:
    return guest.envd.call("POST", "/filesystem.Filesystem/Stat", {"path": path})["entry"]


def _is_folder(entry: Any) -> bool:
    return bool(entry["type"] == "FILE_TYPE_DIRECTORY")


def _last_name(path: str) -> str:
    """Empty for `folder/.`, which stands for the folder's contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..", "~") else name


def _upload(guest: Guest, source: str, target: str, progress: Progress) -> str:
    status = os.stat(source)
    is_folder = stat.S_ISDIR(status.st_mode)
    inside = target.endswith("/")
    try:
        entry = _stat(guest, target)
        target, inside = entry["path"], _is_folder(entry)
    except RefusedError as error:
        if error.code != "not_found":
            raise
    if inside:
        target = posixpath.join(target, _last_name(source.replace(os.sep, "/")))
    if is_folder:
        return _upload_folder(guest, Path(source), target, progress)
    progress.total = status.st_size
    query = {"path": target, "username": guest.user}
    with open(source, "rb") as file:
        chunks = map(progress.count, iter(lambda: file.read(_CHUNK_BYTES), b""))
        with guest.envd.open("POST", "/files", chunks, query, _RAW):
            pass
    written: str = _stat(guest, target)["path"]
    if status.st_mode & stat.S_IXUSR and sys.platform != "win32":
        with guest.start(["chmod", "+x", written]) as child:
            b"".join(_stdout(child))
    return written


def _upload_folder(guest: Guest, source: Path, target: str, progress: Progress) -> str:
    with suppress(RefusedError):  # It exists, or the unpacking will say what is wrong.
        guest.envd.call("POST", "/filesystem.Filesystem/MakeDir", {"path": target})
    written: str = _stat(guest, target)["path"]
    failures: list[Exception] = []
    with guest.start(["tar", "-x", "-o", "-f", "-", "-C", written], stdin=True) as child:

        def feed() -> None:
            try:
                child.write_all(map(progress.count, archives.pack(source)))
                child.close_stdin()
            except RefusedError:
                pass  # tar has ended, and its exit code says whether it was done.
            except Exception as error:
                failures.append(error)
                child.signal("SIGKILL")

        # Beside the reading, or a tar with many complaints would block, and we with it.
        threading.Thread(target=feed, daemon=True).start()
        try:
            b"".join(_stdout(child))
        finally:
            if failures:
                raise failures[0]
    return written


def _download(guest: Guest, source: str, target: str, progress: Progress) -> str:
    entry = _stat(guest, source)
    path = Path(target)
    if path.is_dir() or target.endswith(("/", os.sep)):
        path /= _last_name(source)
        # An earlier download may have left it there.
        if _last_name(source) and path.is_symlink():
            raise InvalidError(f"{path} is a link.", hint="To follow it, name it as the target.")
    if _is_folder(entry):
        with guest.start(["tar", "-c", "-f", "-", "-C", entry["path"], "."]) as child:
            chunks = map(progress.count, _stdout(child))
            try:
                archives.unpack(chunks, path)
            except tarfile.TarError as error:
                raise KeikiError(f"The sandbox's tar gave a damaged archive: {error}") from None
            for _ in chunks:  # Its exit code comes after the archive's end.
                pass
    elif path.exists() and not path.is_file():
        hint = "For a pipe, use: keiki exec ID cat PATH"
        raise InvalidError(f"{path} exists and is not a regular file.", hint=hint)
    else:
        progress.total = int(entry["size"])
        query = {"path": source, "username": guest.user}
        with guest.envd.open("GET", "/files", query=query) as reply:
            chunks = map(progress.count, guest.envd.chunks(reply))
            archives.write_file(path.resolve(), chunks, entry["mode"])
    return os.path.abspath(path)


def _stdout(child: Process) -> Iterator[bytes]:
    complaint = b""
    for channel, data in child.output():
        if channel == "stdout":
            yield data
        else:
            complaint = (complaint + data)[:_MAX_COMPLAINT_BYTES]
    if child.exit_code:
        raise KeikiError(f"The copy is incomplete: {complaint.decode(errors='replace').strip()}")
