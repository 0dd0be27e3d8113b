"""The base root, plus the programs of the heavy workloads."""

from keiki.images import Cache, ensure_root

PACKAGES = (
    *("chromium", "default-jdk-headless", "golang-go", "postgresql", "python3-ipykernel"),
    *("python3-pytest", "python3-websocket", "redis-server", "tmux", "vim-tiny"),
)


def ensure():
    """Downloads the first time, so that call must come before the tests lose their network."""
    return ensure_root(Cache(progress=print), "workloads", PACKAGES).root
