"""Spares each restore the copying of large shared memory, and of large deleted files.

The kernel has no copy-on-write for pages that are written through a shared mapping, but the pool
has. So each becomes a file of the seed, which a restore reflinks and CRIU opens and deletes. A copy
reads from disk the pages that it touches. System V segments and memfds that can be sealed must
stay what they are.
"""

import os
import stat
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import MESSAGES, read_entry, read_image, write_image
from keiki.engine.container.linux import PAGE
from keiki.engine.container.pool import new_name

# Less is copied sooner than it is written to disk.
_MIN_BYTES = 8 << 20

_REGULAR_FILE, _MEMFD_FILE = 1, 18
_LINKED, _GHOST = 0, 1
_AREA, _FILE_SHARED, _ANON_SHARED, _MEMFD = 1, 1 << 7, 1 << 8, 1 << 14
_MAP_ANONYMOUS, _MAP_HUGETLB = 0x20, 0x40000
_CANNOT_BE_SEALED = 1
_LONGEST_NAME = 200  # CRIU can add a suffix
_NO_OWNER = {"uid": 0, "euid": 0, "signum": 0, "pid_type": 0, "pid": 0}
_MAGIC_SIZE = 8
_REMAPS = "remap-fpath.img"
_REMAP_MAGIC = struct.pack("2I", 0x54564319, 0x59133954)


def move_to_seed(images: Path, seed: Path, disk_room: Callable[[], int]) -> bool:
    """Whether any was moved. Memory takes at most half of the room on the guest's disk."""
    ghosts = [image for image in images.glob("ghost-file-*.img") if _is_large(image)]
    shared = {
        int(pagemap.stem.rpartition("-")[2])
        for pagemap in images.glob("pagemap-shmem-*.img")
        if _is_large(_pages(pagemap))
    }
    if not (ghosts or shared):
        return False
    root, editor = seed.stat(), _Editor(images, seed)
    editor.move_deleted_files(ghosts)
    if shared:
        editor.move_memory(shared, disk_room() // 2)
    os.utime(seed, ns=(root.st_atime_ns, root.st_mtime_ns))
    return editor.save()


class _Editor:
    def __init__(self, images: Path, seed: Path) -> None:
        self._images = images
        self._seed = seed
        self._read: dict[Path, tuple[bytes, list[Any]]] = {}
        self._remaps = self._entries(_REMAPS, "Remap")
        self._files = {file.id: file for file in self._entries("files.img", "File")}
        self._last_id = self._last_dumped_id = max(self._files)
        mounts = read_image(next(images.glob("mountpoints-*.img")), "Mount")[1]
        self._root_mount = next(mount.mnt_id for mount in mounts if mount.mountpoint == b"/")
        self._prefix = f".{new_name()}"

    def move_deleted_files(self, ghosts: Collection[Path]) -> None:
        # CRIU finds a watched one by its image.
        watched = {watch.i_ino for file in self._files.values() for watch in file.inotify.watches}
        openings, moved = defaultdict(list), set()
        for remap in self._remaps:
            if remap.remap_type == _GHOST:
                openings[remap.remap_id].append(self._files[remap.orig_id])
        for image in ghosts:
            number = int(image.stem.rpartition("-")[2], 16)
            with image.open("rb") as source:
                source.seek(_MAGIC_SIZE)
                ghost = read_entry(source, "Ghost")
                mounts = {file.reg.mnt_id for file in openings[number]}
                if ghost.ino in watched or mounts != {self._root_mount}:
                    continue
                with self._new_file(openings[number], ghost) as fd:
                    while chunk := read_entry(source, "GhostChunk"):
                        os.lseek(fd, chunk.off, os.SEEK_SET)
                        at, end = source.tell(), source.seek(chunk.len, os.SEEK_CUR)
                        while at < end:
                            at += os.sendfile(fd, source.fileno(), at, end - at)
                    os.utime(fd, ns=(_nanoseconds(ghost.atim), _nanoseconds(ghost.mtim)))
            image.unlink()
            moved.add(number)
        self._remaps[:] = [
            r for r in self._remaps if r.remap_type != _GHOST or r.remap_id not in moved
        ]

    def move_memory(self, shmids: Collection[int], room: int) -> None:
        anonymous, of_memfd = defaultdict(list), defaultdict(list)
        for vma in (vma for mm in self._entries("mm-*.img", "Mm") for vma in mm.vmas):
            if vma.status & _MEMFD:
                of_memfd[self._files[vma.shmid].memfd.inode_id].append(vma)
            elif vma.status == _AREA | _ANON_SHARED and not vma.flags & _MAP_HUGETLB:
                anonymous[vma.shmid].append(vma)
        for shmid, vmas in anonymous.items():
            size = max(vma.pgoff + vma.end - vma.start for vma in vmas)
            if shmid in shmids and size <= room:
                room -= size
                self._move_anonymous(shmid, size, vmas)
        for inode in self._entries("memfd.img", "MemfdInode"):
            vmas = of_memfd[inode.inode_id]
            # One that is only run, or passed around, has to look like a memfd.
            is_memory = any(v.status & _FILE_SHARED and v.fdflags & os.O_RDWR for v in vmas)
            plain = inode.seals == _CANNOT_BE_SEALED and not inode.hugetlb_flag
            if inode.shmid in shmids and is_memory and plain and inode.size <= room:
                room -= inode.size
                self._move_memfd(inode, vmas)
        for descriptor in self._entries("fdinfo-*.img", "Descriptor"):
            if descriptor.type == _MEMFD_FILE:
                descriptor.type = self._files[descriptor.id].type

    def save(self) -> bool:
        if changed := self._last_id > self._last_dumped_id:
            files = self._images / "files.img"
            self._read[files][1][:] = self._files.values()
            self._read[self._images / _REMAPS] = _REMAP_MAGIC, self._remaps
            for image, (magic, entries) in self._read.items():
                write_image(image, magic, entries)
        return bool(changed)

    def _move_anonymous(self, shmid: int, size: int, vmas: Collection[Any]) -> None:
        file = self._add_entry(b"/memfd:")  # as CRIU names it
        for vma in vmas:
            vma.status, vma.shmid, vma.fdflags = _AREA | _FILE_SHARED, file.id, os.O_RDWR
            vma.flags &= ~_MAP_ANONYMOUS
        self._move_pages(shmid, [file], MESSAGES["MemfdInode"](size=size, mode=0o777))

    def _move_memfd(self, inode: Any, vmas: Collection[Any]) -> None:
        name = b"/memfd:" + inode.name.replace(b"/", b"_")[:_LONGEST_NAME]
        files = [
            file
            for file in self._files.values()
            if file.type == _MEMFD_FILE and file.memfd.inode_id == inode.inode_id
        ]
        for file in files:
            was = file.memfd
            self._describe(file, name, flags=was.flags, pos=was.pos, fown=was.fown)
            file.ClearField("memfd")
        for vma in vmas:
            vma.status &= ~_MEMFD
        self._move_pages(inode.shmid, files, inode)

    def _move_pages(self, shmid: int, files: Collection[Any], inode: Any) -> None:
        pagemap = self._images / f"pagemap-shmem-{shmid}.img"
        pages, position = _pages(pagemap), 0
        with linux.opened(pages, os.O_RDONLY) as source, self._new_file(files, inode) as fd:
            for run in read_image(pagemap, "PagemapHead", "Pagemap")[1][1:]:
                linux.reflink(source, fd, position, run.nr_pages * PAGE, run.vaddr)
                position += run.nr_pages * PAGE
            os.ftruncate(fd, inode.size)
        pages.unlink()
        pagemap.unlink()

    @contextmanager
    def _new_file(self, opened_as: Collection[Any], inode: Any) -> Iterator[int]:
        """CRIU deletes a name for each of the entries in `opened_as`."""
        with linux.opened(self._seed, os.O_TMPFILE | os.O_WRONLY) as fd:
            os.ftruncate(fd, inode.size)
            yield fd
            os.fchown(fd, inode.uid, inode.gid)
            os.fchmod(fd, stat.S_IMODE(inode.mode))
            with linux.opened(self._seed, os.O_PATH) as folder:
                for file in opened_as:
                    linux.link_descriptor(fd, folder, name := f"{self._prefix}.{file.id}")
                    link = self._add_entry(f"/{name}".encode())
                    remap = MESSAGES["Remap"](orig_id=file.id, remap_id=link.id, remap_type=_LINKED)
                    self._remaps.append(remap)

    def _add_entry(self, name: bytes) -> Any:
        self._last_id += 1
        file = self._files[self._last_id] = MESSAGES["File"](id=self._last_id)
        self._describe(file, name, flags=os.O_RDWR, pos=0, fown=_NO_OWNER)
        return file

    def _describe(self, file: Any, name: bytes, **opening: Any) -> None:
        file.type = _REGULAR_FILE
        file.reg.CopyFrom(
            MESSAGES["RegularFile"](id=file.id, name=name, mnt_id=self._root_mount, **opening)
        )

    def _entries(self, pattern: str, kind: str) -> list[Any]:
        """Those of all matching images. Changes to them are saved."""
        found = []
        for image in self._images.glob(pattern):
            self._read[image] = read_image(image, kind)
            found += self._read[image][1]
        return found


def _pages(pagemap: Path) -> Path:
    head = read_image(pagemap, "PagemapHead", "Pagemap")[1][0]
    return pagemap.with_name(f"pages-{head.pages_id}.img")


def _is_large(image: Path) -> bool:
    return image.stat().st_size >= _MIN_BYTES


def _nanoseconds(time: Any) -> int:
    return int(time.tv_sec * 10**9 + time.tv_usec * 1000)
