"""The fields of CRIU's protobuf messages that Keiki reads or writes.

Protobuf keeps the fields that are not listed here, so an edited image loses nothing.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is "number name type"; a type that ends in * repeats.
_SCHEMA = {
    "Request": "1 type uint32, 2 opts Options, 3 notify_success bool",
    "Options": """1 images_dir_fd int32, 2 pid int32, 3 leave_running bool, 5 tcp_established bool,
        8 file_locks bool, 9 log_level int32, 10 log_file string, 12 notify_scripts bool,
        13 root string, 17 work_dir_fd int32, 18 link_remap bool, 34 manage_cgroups_mode uint32,
        35 ghost_limit uint32, 37 external string*, 38 empty_ns uint32, 44 freeze_cgroup string,
        45 timeout uint32, 46 tcp_skip_in_flight bool, 64 network_lock uint32,
        68 images_dir string""",
    "Response": "1 type uint32, 2 success bool, 5 notify Notice",
    "Notice": "1 script string, 2 pid int32",
    "Inventory": "11 network_lock_method uint32",
    "Mm": "12 exe_file_id uint32, 14 vmas Vma*",
    "Vma": """1 start uint64, 2 end uint64, 3 pgoff uint64, 4 shmid uint64, 5 prot uint32,
        6 flags uint32, 7 status uint32, 8 fd sint64, 10 fdflags uint32""",
    "PagemapHead": "1 pages_id uint32",
    "Pagemap": "1 vaddr uint64, 2 compat_nr_pages uint32, 4 flags uint32, 5 nr_pages uint64",
    "File": """1 type uint32, 2 id uint32, 3 reg RegularFile, 13 inotify Inotify,
        16 unix UnixSocket, 19 tty Terminal, 20 memfd Memfd""",
    "Terminal": "1 id uint32, 2 tty_info_id uint32, 3 flags uint32, 4 fown Owner, 6 regf_id uint32",
    "TerminalInfo": "1 id uint32, 6 sid uint32, 7 pgrp uint32, 8 rdev uint32",
    "Process": "1 pid uint32, 2 ppid uint32, 3 pgid uint32, 4 sid uint32",
    "Memfd": "2 flags uint32, 3 pos uint64, 4 fown Owner, 5 inode_id uint32",
    "MemfdInode": """1 name bytes, 2 uid uint32, 3 gid uint32, 4 size uint64, 5 shmid uint32,
        6 seals uint32, 7 inode_id uint64, 8 hugetlb_flag uint32, 9 mode uint32""",
    "Owner": "1 uid uint32, 2 euid uint32, 3 signum uint32, 4 pid_type uint32, 5 pid uint32",
    "Ghost": """1 uid uint32, 2 gid uint32, 3 mode uint32, 5 ino uint64, 7 atim Time, 8 mtim Time,
        10 size uint64""",
    "GhostChunk": "1 len uint64, 2 off uint64",
    "Time": "1 tv_sec int64, 2 tv_usec uint64",
    "Inotify": "5 watches Watch*",
    "Watch": "2 i_ino uint64, 5 s_dev uint32",
    "UnixSocket": """2 ino uint32, 3 type uint32, 4 state uint32, 11 name bytes, 14 name_dir bytes,
        15 deleted bool, 17 mnt_id sint32""",
    "Mount": "2 mnt_id uint32, 3 root_dev uint32, 7 mountpoint bytes, 18 ext_key string",
    "Remap": "1 orig_id uint32, 2 remap_id uint32, 3 remap_type uint32",
    "FileLock": "1 flag uint32, 3 pid int32, 4 fd int32",
    "TaskIds": "2 files_id uint32",
    "Descriptor": "1 id uint32, 3 type uint32, 4 fd uint32",
    "RegularFile": """1 id uint32, 2 flags uint32, 3 pos uint64, 5 fown Owner, 6 name bytes,
        7 mnt_id sint32, 8 size uint64, 10 mode uint32, 11 build_id uint32*""",
    "Userns": "1 uid_map IdExtent*, 2 gid_map IdExtent*",
    "IdExtent": "1 first uint32, 2 lower_first uint32, 3 count uint32",
}
_SIZE = struct.Struct("I")
_COMMON_MAGIC = _SIZE.pack(0x54564319)


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="criu.proto", syntax="proto2")
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for number, name, spelled in map(str.split, fields.split(",")):
            kind = spelled.rstrip("*")
            label = kinds.LABEL_OPTIONAL if kind == spelled else kinds.LABEL_REPEATED
            field = described.field.add(name=name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type_name = kind
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _SCHEMA}


MESSAGES = _build()


def read_image(path: Path, *kinds: str) -> tuple[bytes, list[Any]]:
    """An image's magic and entries. The last of `kinds` serves for all remaining entries."""
    data = path.read_bytes()
    position = start = _SIZE.size * (2 if data.startswith(_COMMON_MAGIC) else 1)
    entries: list[Any] = []
    while position < len(data):
        end = position + _SIZE.size + _SIZE.unpack_from(data, position)[0]
        message = MESSAGES[kinds[min(len(entries), len(kinds) - 1)]]
        entries.append(message.FromString(data[position + _SIZE.size : end]))
        position = end
    return data[:start], entries


def read_entry(image: BinaryIO, kind: str) -> Any:
    """The next entry of an image that has data between them. None at its end."""
    size = image.read(_SIZE.size)
    return MESSAGES[kind].FromString(image.read(_SIZE.unpack(size)[0])) if size else None


def write_image(path: Path, magic: bytes, entries: Iterable[Any]) -> None:
    parts = (entry.SerializeToString() for entry in entries)
    path.write_bytes(magic + b"".join(_SIZE.pack(len(part)) + part for part in parts))
