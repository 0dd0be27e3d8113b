"""What the agent writes into every sandbox, and a diff therefore leaves out."""

import re
import stat
from collections.abc import Iterator
from dataclasses import replace

from keiki.engine.trees import Change, Version
from keiki.toolchain import RUNTIME_MOUNT

PATHS = {
    tuple(path[1:].split("/"))
    for path in (
        RUNTIME_MOUNT,
        "/etc/hostname",
        "/etc/machine-id",
        "/run/crucible/fork-id",
        "/run/keiki",
        "/usr/local/share/ca-certificates/keiki.crt",
        "/var/lib/dbus/machine-id",
    )
}

_MAX_MARKED_BYTES = 4 << 20
_AUTHORITIES = rb"(?s)# Added by Keiki: .*?(?:# End of Keiki's\n|\Z)"
# These are the user's too, but for the marked lines.
_MARKS = {
    tuple(path[1:].split("/")): re.compile(mark)
    for path, mark in {
        "/etc/hosts": rb"(?m)^127\.0\.1\.1\t\S+ # this sandbox\n",
        "/etc/ssl/certs/ca-certificates.crt": _AUTHORITIES,
        "/etc/pki/tls/certs/ca-bundle.crt": _AUTHORITIES,
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem": _AUTHORITIES,
    }.items()
}


def without_marks(changes: Iterator[Change]) -> Iterator[Change]:
    for change in changes:
        mark, old, new = _MARKS.get(change.path), change.old, change.new
        if not (mark and old and new and _is_small_file(old) and _is_small_file(new)):
            yield change
            continue
        old, new = _cleaned(old, mark), _cleaned(new, mark)
        if (old.mode, old.owner, old.read()) != (new.mode, new.owner, new.read()):
            yield Change(change.path, old, new)


def _is_small_file(version: Version) -> bool:
    return stat.S_ISREG(version.mode) and version.size <= _MAX_MARKED_BYTES


def _cleaned(version: Version, mark: re.Pattern[bytes]) -> Version:
    content = mark.sub(b"", version.read())
    return replace(version, size=len(content), read=lambda: content)
