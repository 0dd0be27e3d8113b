"""Reads a finished dump, and edits it for the restores to come."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import MESSAGES, read_image, write_image
from keiki.engine.container.id_ranges import USERNS_IMAGE
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region

LOCK_WITH_NFTABLES, LOCK_NOTHING = 2, 3
MAP_ANONYMOUS, MAP_NORESERVE = 0x20, 0x4000
FILE_PRIVATE, ANON_PRIVATE = 1 << 6, 1 << 9

_MAP_PRIVATE, _REGULAR, _HEAP = 0x2, 1, 1 << 5
_PAGES_PRESENT = 1 << 2


def plain_mappings(images: Path) -> set[tuple[int, int, int]]:
    """The pid, start and size of each private mapping with no flag that sets it apart."""
    return {
        (pid, vma.start, vma.end - vma.start)
        for pid in pids(images)
        for vma in read_image(images / f"mm-{pid}.img", "Mm")[1][0].vmas
        if vma.status & ~_HEAP in (_REGULAR | ANON_PRIVATE, _REGULAR | FILE_PRIVATE)
        and vma.flags & ~(MAP_NORESERVE | MAP_ANONYMOUS) == _MAP_PRIVATE
    }


def plain_bytes(images: Path) -> int:
    """The memory that every restore reads a private copy of."""
    return sum(file.stat().st_size for file in images.glob("pages-*.img"))


def files_being_written(images: Path) -> set[str]:
    files = read_image(images / "files.img", "File")[1]
    return {os.fsdecode(file.reg.name) for file in files if file.reg.flags & os.O_ACCMODE}


def has_connections(images: Path) -> bool:
    return any(images.glob("tcp-stream-*.img"))


def set_network_lock(images: Path, method: int) -> None:
    magic, (inventory,) = read_image(images / "inventory.img", "Inventory")
    inventory.network_lock_method = method
    write_image(images / "inventory.img", magic, [inventory])


def drop_cgroups(images: Path) -> None:
    """The engine sets them up. Given their image, CRIU starts a helper that only threads call."""
    threads, processes = (len(list(images.glob(f"{kind}-*.img"))) for kind in ("core", "mm"))
    if threads == processes:
        (images / "cgroup.img").unlink(missing_ok=True)


def make_portable(images: Path) -> None:
    """Take the host's ID range from the working folder of each restore."""
    for image in images.glob("userns-*.img"):
        image.unlink()
        image.symlink_to(f"/proc/self/cwd/{USERNS_IMAGE}")


def pids(images: Path) -> list[int]:
    return sorted(int(image.stem.removeprefix("mm-")) for image in images.glob("mm-*.img"))


def remove_pages(images: Path, pid: int, regions: Sequence[Region]) -> list[tuple[int, int]]:
    """Returns the start and end of each stretch of pages that is left."""
    pagemap = images / f"pagemap-{pid}.img"
    magic, (head, *entries) = read_image(pagemap, "PagemapHead", "Pagemap")
    if not regions:
        return _spans(entries)
    pages = images / f"pages-{head.pages_id}.img"
    kept = []
    with linux.opened(pages, os.O_RDONLY) as old:
        pages.unlink()
        with pages.open("wb") as new:
            os.fchmod(new.fileno(), os.fstat(old).st_mode)
            for address, size, position in _outside(entries, regions):
                count = size // PAGE
                entry = {"compat_nr_pages": 0, "nr_pages": count, "flags": _PAGES_PRESENT}
                kept.append(MESSAGES["Pagemap"](vaddr=address, **entry))
                end = position + size
                while position < end:
                    position += new.write(os.pread(old, min(end - position, 1 << 20), position))
    write_image(pagemap, magic, [head, *kept])
    return _spans(kept)


def _spans(entries: Sequence[Any]) -> list[tuple[int, int]]:
    return [(entry.vaddr, entry.vaddr + entry.nr_pages * PAGE) for entry in entries]


def _outside(entries: Sequence[Any], regions: Sequence[Region]) -> Iterator[tuple[int, int, int]]:
    """The address, size and file position of the dumped pages that are in no region."""
    position = next_region = 0
    for entry in entries:
        address, end = entry.vaddr, entry.vaddr + entry.nr_pages * PAGE
        while address < end:
            while next_region < len(regions) and _end(regions[next_region]) <= address:
                next_region += 1
            region = regions[next_region] if next_region < len(regions) else None
            if region and region.start <= address:
                stop = min(end, _end(region))
            else:
                stop = min(end, region.start) if region else end
                yield address, stop - address, position
            position += stop - address
            address = stop


def _end(region: Region) -> int:
    return region.start + region.size
