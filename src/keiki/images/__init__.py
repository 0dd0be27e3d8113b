"""What Keiki fetches and builds once per host: CRIU, the agent's runtime and the base root."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from keiki.images.base import ensure_root
from keiki.images.cache import Cache, Progress
from keiki.images.criu import ensure_criu
from keiki.images.runtime import ensure_runtime
from keiki.toolchain import Criu, Runtime

__all__ = ["Cache", "Images", "Progress", "ensure_criu", "ensure_root", "ensure_runtime", "prepare"]


@dataclass(frozen=True)
class Images:
    criu: Criu
    runtime: Runtime
    base_root: Path
    base_digest: str


def prepare(
    cache_dir: Path | None = None,
    progress: Progress | None = None,
    base_packages: Sequence[str] = (),
) -> Images:
    """Build whatever the cache lacks. It all stays in place until this process ends."""
    cache = Cache(cache_dir, progress)
    with ThreadPoolExecutor() as pool:
        base = pool.submit(ensure_root, cache, "base", base_packages)
        criu = pool.submit(ensure_criu, cache)
        runtime = pool.submit(ensure_runtime, cache)
        return Images(criu.result(), runtime.result(), base.result().root, base.result().label)
