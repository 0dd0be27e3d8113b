"""The steps of a template's build that must work on an image with no shell and no tools.

A program of its own, run as root: `build_steps OPERATION ARGUMENT...`.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zlib
from itertools import count, takewhile
from pathlib import Path

from keiki.guest import accounts
from keiki.guest.accounts import Account
from keiki.guest.entries import make_folders
from keiki.guest.protocol import Refusal

# What E2B's SDKs run, with the package that has it on Debian, Alpine and Fedora.
_TOOLS = {
    "bash": ("bash", "bash", "bash"),
    "sudo": ("sudo", "sudo", "sudo"),
    "git": ("git", "git", "git"),
    "curl": ("curl ca-certificates", "curl ca-certificates", "curl"),
    "ss": ("iproute2", "iproute2", "iproute"),
    "pgrep": ("procps", "procps", "procps-ng"),
}
_INSTALLERS = {
    "apt-get": (0, "apt-get -q update && apt-get -qq install --no-install-recommends"),
    "apk": (1, "apk add --no-cache"),
    "dnf": (2, "dnf -q -y install"),
    "microdnf": (2, "microdnf -y install"),
    "yum": (2, "yum -q -y install"),
}
_WILDCARD = re.compile(r"[*?\[]|\{.*,|[+@!]\(")
_KEEP_PATH = "keiki_path=$PATH # See /etc/profile.d/00-keiki-path.sh\n"
_RESTORE_PATH = """\
# Commands start in a login shell, and /etc/profile would replace the template's PATH.
if [ "${keiki_path-}" ]; then PATH=$keiki_path; fi
unset keiki_path
"""


def install_tools() -> None:
    """Fails only if the image has a package manager, and that does."""
    if not (tools := [tool for tool in _TOOLS if not shutil.which(tool)]):
        return
    if not (installer := next(filter(shutil.which, _INSTALLERS), None)):
        print(f"The image lacks {', '.join(tools)}, and has no package manager")
        return
    _make_tmp()
    family, command = _INSTALLERS[installer]
    print(f"Installing {', '.join(tools)}", flush=True)
    packages = " ".join(_TOOLS[tool][family] for tool in tools)
    environment = {"PATH": os.environ["PATH"], "DEBIAN_FRONTEND": "noninteractive"}
    if subprocess.call(f"{command} {packages}", shell=True, env=environment):
        sys.exit(f"{installer} could not install {', '.join(tools)}")


def provision(user: str) -> None:
    """Give an image the account and the shell that E2B's SDKs count on."""
    _make_tmp()
    if not os.path.exists("/bin/bash") and (shell := shutil.which("bash") or shutil.which("sh")):
        _write("/bin/bash", f'#!{shell}\nexec {shell} "$@"\n', 0o755)
    if (profile := Path("/etc/profile")).is_file():
        profile.write_bytes(_KEEP_PATH.encode() + profile.read_bytes())
        _write("/etc/profile.d/00-keiki-path.sh", _RESTORE_PATH, 0o644)
    add_user(user)
    _write("/etc/sudoers.d/keiki", f"{user} ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)


def add_user(spec: str) -> None:
    """Make the account, unless it exists or is a number."""
    name = spec.partition(":")[0]
    try:
        Account(name)
    except Refusal:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}", name):
            raise Refusal("invalid", f"'{name}' cannot be the name of a user") from None
        _add_account(name)
    Account(spec)


def make_workdir(path: str, user: str) -> None:
    make_folders(path, Account(user))
    if not os.path.isdir(path):
        raise Refusal("path", f"'{path}' is not a directory")


def copy(source: str, destination: str, workdir: str, user: str, owner: str, mode: str) -> None:
    """Unpack the tar on stdin, whose names start at the client's build context, as COPY does."""
    account = Account(owner or user)
    destination = os.path.join(workdir or Account(user).home, destination)
    fixed = tuple(takewhile(lambda part: not _WILDCARD.search(part), _parts(source)))

    def target_of(name: str, is_folder: bool) -> str:
        parts = _parts(name)
        if ".." in parts or parts[: len(fixed)] != fixed:
            raise Refusal("invalid", f"The upload holds '{name}', which is outside '{source}'")
        below = parts[len(fixed) :]
        if not (below or is_folder) and (
            destination.endswith(("/", "/.")) or os.path.isdir(destination)
        ):
            below = parts[-1:]
        return os.path.normpath(os.path.join(destination, *below))

    # tarfile's own inflating copies its whole buffer for every header, so many files are slow.
    stdin = io.BufferedReader(io.FileIO(0), 1 << 16)
    stream = gzip.GzipFile(fileobj=stdin) if stdin.peek(2).startswith(b"\x1f\x8b") else stdin
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            path = target_of(member.name, member.isdir())
            if member.isdir() and _parts(member.name) == fixed and not mode:
                make_folders(path, account)  # Only the contents are copied, not the folder's mode.
            if member.isdir() and os.path.isdir(path):
                continue
            make_folders(os.path.dirname(path), account)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            if member.isdir():
                os.mkdir(path)
            elif member.issym():
                os.symlink(member.linkname, path)
            elif member.islnk():
                os.link(target_of(member.linkname, False), path, follow_symlinks=False)
                continue
            elif member.isfile() and (content := archive.extractfile(member)):
                with open(path, "xb") as file:
                    shutil.copyfileobj(content, file)
            else:
                continue
            os.chown(path, account.uid, account.gid, follow_symlinks=False)
            if not member.issym():
                os.chmod(path, int(mode, 8) if mode else member.mode)
                os.utime(path, (member.mtime, member.mtime))


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in os.path.normpath(path).split("/") if part not in ("", "."))


def _make_tmp() -> None:
    if not os.path.isdir("/tmp"):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)


def _add_account(name: str) -> None:
    users, groups = accounts.users, accounts.groups
    uid = next(n for n in count(1000) if n not in users.by_id and n not in groups.by_id)
    if not users.by_name:
        _append("/etc/passwd", "root:x:0:0:root:/:/bin/sh")
    if not (group := groups.by_name.get(name)):
        _append("/etc/group", f"{name}:x:{uid}:")
    gid, home = int(group[2]) if group else uid, f"/home/{name}"
    _append("/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:/bin/bash")
    if os.path.exists("/etc/shadow"):
        _append("/etc/shadow", f"{name}:*:::::::")
    if os.path.isdir("/etc/skel") and not os.path.exists(home):
        shutil.copytree("/etc/skel", home, symlinks=True)
    os.makedirs(home, exist_ok=True)
    for path in (Path(home), *Path(home).rglob("*")):
        os.chown(path, uid, gid, follow_symlinks=False)


def _append(path: str, line: str) -> None:
    lines = [*accounts.read_small(path).splitlines(), line.encode(), b""]
    Path(path).write_bytes(b"\n".join(lines))


def _write(path: str, text: str, mode: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(path).write_text(text)
    os.chmod(path, mode)


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        sys.exit(f"The upload is not a whole tar archive: {error}")
    except (Refusal, OSError) as error:
        sys.exit(str(error))
