"""One image on its way from a registry or an archive to a root file system."""

import asyncio
import base64
import hashlib
import json
import os
import platform
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from keiki.errors import KeikiError
from keiki.images.oci import tools
from keiki.images.oci.config import RunConfig, parse_config
from keiki.images.oci.gateway import Dial, Gateway
from keiki.images.oci.reference import Reference
from keiki.images.oci.tools import ImageError

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_SKOPEO = ("skopeo", "--insecure-policy", "--tmpdir=/work")
# Layers are stored plain, since older versions of umoci cannot read zstd.
_COPY = (*_SKOPEO, "copy", "--quiet", "--remove-signatures", "--format=oci", "--dest-decompress")
_GZIP = b"\x1f\x8b"
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"


@dataclass(frozen=True)
class Credentials:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Tree:
    root: Path
    config: RunConfig
    content_bytes: int
    entries: int


@asynccontextmanager
async def workspace(parent: Path) -> AsyncIterator["Workspace"]:
    """Everything that it fetched and unpacked is removed at the end."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield Workspace(folder)
    finally:
        await asyncio.shield(remove_tree(folder))


async def remove_tree(folder: Path) -> None:
    """rm copes with any depth, and shutil does not."""
    await (await asyncio.create_subprocess_exec("rm", "-rf", "--", folder)).wait()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._work = folder / "work"
        self._work.mkdir()
        os.chown(self._work, tools.NOBODY, tools.NOBODY)
        self.archive = self._work / "archive"
        """Where to put what `load` reads."""

    async def resolve(self, reference: Reference, login: Credentials | None, dial: Dial) -> str:
        """The digest that the registry has under that name now."""
        logins = {}
        if login:
            pair = base64.b64encode(f"{login.username}:{login.password}".encode())
            logins[reference.registry] = {"auth": pair.decode()}
        (self._work / "auth.json").write_text(json.dumps({"auths": logins}))
        argv = (*_SKOPEO, "inspect", "--raw", *_access(reference, "--"))
        return _digest(await self._online(argv, reference, dial))

    async def download(self, reference: Reference, digest: str, dial: Dial) -> None:
        """Follows `resolve`."""
        pinned = replace(reference, version=f"@{digest}")
        argv = (*_COPY, "--retry-times=2", *_access(pinned, "--src-"), "dir:image")
        await self._online(argv, reference, dial)

    async def load(self) -> str:
        """Read `archive`, which is from `docker save` or is an OCI archive. Returns its digest."""
        try:
            with self.archive.open("rb") as file:
                if file.read(2) == _GZIP:  # skopeo 1.9 takes such an archive for a cut one.
                    self.archive.rename(self._work / "archive.gz")
                    await tools.run(self._folder, ("gzip", "--decompress", "archive.gz"))
            await tools.run(self._folder, (*_COPY, "docker-archive:archive", "dir:image"))
        except ImageError as error:
            try:
                await tools.run(self._folder, (*_COPY, "oci-archive:archive", "dir:image"))
            except ImageError:
                raise ImageError(f"The archive holds no single image: {error}") from None
        return _digest((self._work / "image/manifest.json").read_bytes())

    async def names(self) -> list[str]:
        """The names that `docker save` wrote into `archive`. Follows `load`."""
        try:
            listing = await tools.run(
                self._folder, (*_SKOPEO, "list-tags", "docker-archive:archive")
            )
        except ImageError:
            return []
        return [name for name in json.loads(listing)["Tags"] or () if not name.startswith("@")]

    async def unpack(self) -> Tree:
        """Follows `download` or `load`."""
        self.archive.unlink(missing_ok=True)
        try:
            text = await tools.run(self._folder, (*_SKOPEO, "inspect", "--config", "dir:image"))
            config = parse_config(text, _ARCHITECTURE)
            self._make_layout()
            await tools.run(self._folder, ("umoci", "raw", "unpack", "--image=oci:image", "root"))
            root = self._work / "root"
            return Tree(root, config, *await asyncio.to_thread(_survey, root))
        except (ImageError, OSError) as error:
            raise ImageError(f"Cannot unpack the image: {error}") from None

    async def _online(self, argv: tuple[str, ...], reference: Reference, dial: Dial) -> bytes:
        local = (reference.host, reference.port or 80) if reference.is_loopback else None
        gateway = Gateway(dial, local)
        try:
            return await tools.run(self._folder, argv, gateway)
        except ImageError as error:
            if isinstance(refusal := gateway.failure, KeikiError):
                message = f"Cannot pull {reference}: {refusal.message}"
                raise ImageError(message, hint=refusal.hint) from None
            raise ImageError(f"Cannot pull {reference}: {gateway.failure or error}") from None

    def _make_layout(self) -> None:
        """skopeo's folder holds the blobs of an OCI layout, so one is made by renaming."""
        layout, blobs = self._work / "oci", self._work / "oci/blobs/sha256"
        blobs.parent.mkdir(parents=True)
        (self._work / "image").rename(blobs)
        document = json.loads((blobs / "manifest.json").read_bytes())
        for layer in document["layers"] or ():
            layer["mediaType"] = _LAYER
        manifest = json.dumps(document).encode()
        entry = {
            "mediaType": _MANIFEST,
            "digest": (digest := _digest(manifest)),
            "size": len(manifest),
            "annotations": {"org.opencontainers.image.ref.name": "image"},
        }
        (blobs / digest.removeprefix("sha256:")).write_bytes(manifest)
        (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
        (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


def _access(reference: Reference, prefix: str) -> tuple[str, ...]:
    """As for Docker, only a registry on loopback may do without TLS."""
    verify = "false" if reference.is_loopback else "true"
    return f"{prefix}authfile=auth.json", f"{prefix}tls-verify={verify}", f"docker://{reference}"


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _survey(root: Path) -> tuple[int, int]:
    """Remove devices, and count bytes and entries."""
    size = entries = 0
    folders = [str(root)]
    while folders:
        with os.scandir(folders.pop()) as listing:
            for entry in listing:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                    os.unlink(entry.path)
                    continue
                entries += 1
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
                else:
                    size += status.st_size
    return size, entries
