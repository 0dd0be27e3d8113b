"""Who this sandbox is: the defaults of its commands and paths, and the files that name it."""

from __future__ import annotations

import os
import stat

from keiki.guest import codec, network
from keiki.guest.accounts import Account, read_small
from keiki.guest.protocol import VERSION, Refusal
from keiki.guest.spawn import spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from keiki.guest.session import Call

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HOOK = "/etc/keiki/on-fork"
_DBUS_MACHINE_ID = "/var/lib/dbus/machine-id"
_HOSTS = "/etc/hosts"
_HOSTS_MARK = b"# this sandbox"
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback"


class Sandbox:
    def __init__(self) -> None:
        self._id: str | None = None
        self._env: dict[str, str] = {}
        self._user = "root"
        self._workdir: str | None = None
        self.trust = network.Trust()

    async def adopt(
        self,
        call: Call,
        *,
        identity: dict[str, Any],
        hostname: str,
        machine_id: str,
        fork_id: str,
        env: dict[str, str],
        user: str,
        workdir: str | None,
        nameserver: str,
        **_from_newer_daemons: object,
    ) -> dict[str, object]:
        self._env, self._user, self._workdir = env, user, workdir
        previous, self._id = self._id, identity["sandbox_id"]
        problems = []
        if previous is None:
            try:
                network.set_nameserver(nameserver)
            except OSError as error:
                problems.append(f"Could not set the nameserver: {error.strerror}")
        if previous != self._id:
            files = {
                "/etc/hostname": hostname.encode(),
                "/etc/machine-id": machine_id.encode(),
                _HOSTS: _hosts_naming(hostname),
                "/run/crucible/fork-id": fork_id.encode(),
                "/run/keiki/identity.json": codec.encode(identity),
                "/run/keiki/environment.json": codec.encode(env),
            }
            if os.path.isfile(_DBUS_MACHINE_ID) and not os.path.islink(_DBUS_MACHINE_ID):
                files[_DBUS_MACHINE_ID] = machine_id.encode()
            for path, content in files.items():
                try:
                    _overwrite(path, content + b"\n")
                except OSError as error:
                    problems.append(f"Could not write {path}: {error.strerror}")
            if previous is not None and os.access(_HOOK, os.X_OK):
                try:
                    root = Account("root")
                    spawn([_HOOK], self.environment(root), "/", root, capture=False)
                except Refusal as error:
                    problems.append(str(error))
        return {"version": VERSION, "problems": problems, "trusted": self.trust.digest}

    def account(self, user: str | None) -> Account:
        return Account(user or self._user)

    def environment(self, account: Account) -> dict[str, str]:
        name = account.name
        return {
            "PATH": DEFAULT_PATH,
            "HOME": account.home,
            "USER": name,
            "LOGNAME": name,
            **self.trust.variables,
            **self._env,
        }

    def resolve(self, path: str | None, account: Account) -> str:
        """An absolute path. Nothing means the workdir, and a relative path starts at home."""
        path = path or self._workdir or "~"
        if "\0" in path:
            raise Refusal("invalid", "A path cannot hold a NUL character")
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        return "/" + os.path.normpath(os.path.join("/", account.home, path)).lstrip("/")

    def locate(self, path: str, user: str | None) -> tuple[str, Account]:
        account = self.account(user)
        return self.resolve(path, account), account


def _hosts_naming(hostname: str) -> bytes:
    lines = read_small(_HOSTS).splitlines()
    kept = [line for line in lines if not line.endswith(_HOSTS_MARK)] or [_LOCALHOST]
    return b"\n".join([*kept, b"127.0.1.1\t%s %s" % (hostname.encode(), _HOSTS_MARK)])


def _overwrite(path: str, content: bytes) -> None:
    # O_TRUNC spares overlayfs the copy of the old content. But the hosts file has the user's own
    # lines, which a full disk must not cost them, so that one is cut to length last.
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    flags |= 0 if path == _HOSTS else os.O_TRUNC
    try:
        fd = os.open(path, flags, 0o644)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = os.open(path, flags, 0o644)
    try:
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            os.write(fd, content)
            if status.st_size > len(content):
                os.ftruncate(fd, len(content))
    finally:
        os.close(fd)
