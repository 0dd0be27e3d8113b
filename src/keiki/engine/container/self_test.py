"""Shows that this CRIU, on this kernel, dumps and restores a guest and shares its memory."""

from keiki.engine.container import frames
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.machine import ContainerMachine
from keiki.engine.container.regions import lay_out
from keiki.errors import EngineError


def require_sharing(checkpoint: ContainerCheckpoint, copy: ContainerMachine) -> None:
    """The copy's agent listens, and most of its memory is the very pages that the zygote holds."""
    copy.connect_agent().close()
    if not (zygote := checkpoint.zygote):
        raise EngineError("no memory was loaded into a zygote")
    shared = held = 0
    with (
        frames.pagemap_of(zygote.pid) as ours,
        frames.pagemap_of(copy.pid) as theirs,
    ):
        for region, offset in zip(checkpoint.regions, lay_out(checkpoint.regions), strict=True):
            loaded = frames.in_memory(ours, zygote.arena + offset, region.size)[0]
            placed = frames.in_memory(theirs, region.start, region.size)[0]
            shared += int(frames.same(loaded, placed).sum())
            held += int((loaded != frames.ABSENT).sum())
    if shared * 2 <= held:
        raise EngineError(f"a copy shares {shared} of {held} pages")
