"""The root file system of the `base` template."""

import re
from collections.abc import Sequence
from pathlib import Path

from keiki.errors import InvalidError
from keiki.images import debian
from keiki.images.cache import Cache, Entry, fingerprint

PACKAGES = (
    *("ca-certificates", "curl", "git", "iproute2", "less", "netbase", "procps", "sudo"),
    *("ncurses-base", "ncurses-bin", "unzip", "xz-utils"),
    *("python3", "python3-dev", "python3-pip", "python3-venv", "python-is-python3"),
    *("nodejs", "npm", "g++", "gcc", "libc6-dev", "make", "patch"),
)

_DPKG_OPTIONS = (
    "force-unsafe-io",
    *(f"path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
    "path-include=/usr/share/doc/*/copyright",
    "path-include=/usr/share/doc/apt/examples/sources.list",
)

# Runs inside the new root.
_CONFIGURE = r"""
useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
# Every copy has a hostname of its own, which sudo would try to resolve.
echo 'Defaults !fqdn' > /etc/sudoers.d/hostname
chmod 440 /etc/sudoers.d/user /etc/sudoers.d/hostname

# A sandbox is the user's own to break. npm's global folder is opened for the same reason.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' > /etc/pip.conf
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
install -d -o user -g user /usr/local/bin /usr/local/lib/node_modules

# Every command starts a login shell, so these start no process and keep the caller's PATH.
cat > /etc/profile <<'END'
umask 022
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
if [ "${PS1-}" ] && [ "${BASH-}" ]; then . /etc/bash.bashrc; fi
END
cat > /etc/skel/.profile <<'END'
PATH="$HOME/.local/bin:$PATH"
if [ "${BASH-}" ] && [ -f "$HOME/.bashrc" ]; then . "$HOME/.bashrc"; fi
END
cp /etc/skel/.profile /root/.profile
cp /etc/skel/.profile /home/user/.profile
rm -f /etc/skel/.bash_logout /home/user/.bash_logout
touch /home/user/.sudo_as_admin_successful
chown user:user /home/user/.sudo_as_admin_successful
"""

# Runs on the host once mmdebstrap has finished, with the new root as its working directory.
_FORGET_HOST = r"""
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/apt/sources.list.d/* etc/resolv.conf etc/machine-id
cp usr/share/doc/apt/examples/sources.list etc/apt/sources.list
: > etc/resolv.conf
: > etc/machine-id
echo sandbox > etc/hostname
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' > etc/hosts
find dev tmp -mindepth 1 -delete
find var/log -type f -delete
"""


def ensure_root(cache: Cache, kind: str = "base", extra_packages: Sequence[str] = ()) -> Entry:
    """The base root, or under another `kind` one with more packages. Its label is its digest."""
    for name in extra_packages:
        if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+", name):
            raise InvalidError(f"{name!r} is not the name of a Debian package.")
    options = (
        "--variant=apt",
        f"--include={','.join([*PACKAGES, *extra_packages])}",
        *(f"--dpkgopt={option}" for option in _DPKG_OPTIONS),
    )
    recipe = (debian.STABLE, options, _CONFIGURE, _FORGET_HOST)

    def build(root: Path) -> str:
        debian.bootstrap(
            debian.STABLE,
            root,
            options,
            lambda step: cache.progress(f"{kind}: {step}"),
            security=True,
        )
        path = "PATH=/usr/sbin:/usr/bin"
        debian.output("unshare", f"--root={root}", "env", "-i", path, "sh", "-ec", _CONFIGURE)
        debian.output("env", f"--chdir={root}", "sh", "-ec", _FORGET_HOST)
        return fingerprint(recipe, (root / "var/lib/dpkg/status").read_bytes())

    return cache.ensure(kind, recipe, build)
