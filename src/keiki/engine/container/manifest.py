"""What a stored checkpoint says about itself. Its presence marks the checkpoint as complete."""

import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter
from xxhash import xxh3_64_hexdigest

from keiki.engine.container import linux
from keiki.engine.container.regions import Region
from keiki.engine.container.volume_holds import FileHold
from keiki.errors import HostError

FORMAT = 1
_NAME = "manifest"  # a line of JSON, and a line with its checksum


@dataclass(frozen=True)
class Memory:
    criu_version: str
    runtime: str
    """The digest of the runtime that the guest has mapped."""
    regions: tuple[Region, ...]
    shared_bytes: int
    """In the regions."""
    plain_bytes: int
    """In CRIU's own images, of which every machine gets a private copy."""
    locks_network: bool
    """Whether a restore has TCP connections to keep packets from."""
    hostname: str
    holds: tuple[FileHold, ...] = ()


@dataclass(frozen=True)
class Manifest:
    layers: tuple[str, ...]
    """Topmost first."""
    memory: Memory | None = None
    ancestors: tuple[str, ...] = ()
    """Nearest first. Only a hint for sharing: a checkpoint is whole without them."""
    cpu: tuple[str, ...] = ()
    """The features that its processes may rely on."""
    end_of: str | None = None
    """The machine that was to end in it, so that a pause can be finished after a crash."""
    format: int = FORMAT


@dataclass(frozen=True)
class _Versioned:
    format: int


_MANIFEST, _VERSIONED = TypeAdapter(Manifest), TypeAdapter(_Versioned)


def write(folder: Path, manifest: Manifest) -> None:
    """Returns once the manifest and all that was written before it are on the disk."""
    text = _MANIFEST.dump_json(manifest)
    draft = folder / f"{_NAME}.new"
    draft.write_bytes(b"%b\n%b\n" % (text, _checksum(text)))
    linux.sync_file_system(folder)
    draft.rename(folder / _NAME)
    with linux.opened(folder, os.O_RDONLY) as fd:
        os.fsync(fd)


def read(folder: Path) -> Manifest | None:
    """None if the checkpoint was never completely stored, or its manifest is damaged."""
    try:
        text, _, checksum = (folder / _NAME).read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    if checksum.strip() != _checksum(text):
        return None
    require_format(text, FORMAT, str(folder))
    return _MANIFEST.validate_json(text)


def require_format(text: str | bytes, newest: int, what: str) -> None:
    """Call it before parsing the rest, which a newer format may have changed."""
    if (version := _VERSIONED.validate_json(text).format) > newest:
        raise HostError(
            f"{what} has format {version}, and this Keiki reads up to {newest}",
            hint="Run the newer Keiki that wrote it.",
        )


def _checksum(text: bytes) -> bytes:
    return xxh3_64_hexdigest(text).encode()
