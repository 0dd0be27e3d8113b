"""The tars that COPY steps read, kept by team and by the hash that the client gives them."""

import asyncio
import hmac
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterable, Collection
from pathlib import Path
from typing import BinaryIO

from keiki.core.ids import same_secret
from keiki.core.templates.plan import check_files_hash
from keiki.errors import HostError, InvalidError, UnauthenticatedError
from keiki.images.oci import require_room

MAX_UPLOAD_BYTES = 10 << 30
GRANT_SECONDS = 3600
KEEP_UNUSED_SECONDS = 24 * 3600

_BATCH_BYTES = 1 << 20


async def receive(data: AsyncIterable[bytes], file: BinaryIO, limit: int) -> None:
    """Write a client's stream, while it is within `limit` and the disk has room."""

    def write(batch: bytearray) -> None:
        require_room(Path(file.name).parent)
        try:
            file.write(batch)
            file.flush()
        except OSError as error:
            raise HostError(f"Cannot store the upload: {error.strerror}") from error

    batch, size = bytearray(), 0
    async for chunk in data:
        if (size := size + len(chunk)) > limit:
            raise InvalidError(f"The upload is larger than the limit of {limit >> 30} GiB")
        batch += chunk
        if len(batch) >= _BATCH_BYTES:
            await asyncio.to_thread(write, batch)
            batch = bytearray()
    await asyncio.to_thread(write, batch)


class Uploads:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._secret = secrets.token_bytes(32)

    def path(self, team_id: str | None, files_hash: str) -> Path:
        check_files_hash(files_hash)
        return self._folder / f"{team_id}.{files_hash}"

    def renew(self, team_id: str | None, files_hash: str) -> bool:
        """Keep it for another day, and say whether it is there."""
        try:
            os.utime(self.path(team_id, files_hash))
        except FileNotFoundError:
            return False
        return True

    def grant(self, team_id: str | None, files_hash: str) -> str:
        """Lets its bearer write that one upload for an hour."""
        return self._signed(f"{team_id}.{files_hash}.{int(time.time()) + GRANT_SECONDS}")

    async def put(self, grant: str, data: AsyncIterable[bytes]) -> None:
        claim = grant.rpartition(".")[0]
        if not (grant.isascii() and same_secret(grant, self._signed(claim))):
            raise UnauthenticatedError("The upload's address is not valid", hint="Build again.")
        team_id, files_hash, expiry = claim.split(".")
        if int(expiry) < time.time():
            raise UnauthenticatedError("The upload's address has expired", hint="Build again.")
        descriptor, partial = tempfile.mkstemp(dir=self._folder)
        os.close(descriptor)
        try:
            with open(partial, "wb") as file:
                await receive(data, file, MAX_UPLOAD_BYTES)
                await asyncio.to_thread(os.fsync, file.fileno())
            os.replace(partial, self.path(team_id, files_hash))
        finally:
            Path(partial).unlink(missing_ok=True)

    def collect(self, kept: Collection[Path]) -> None:
        for path in self._folder.iterdir():
            if path not in kept and time.time() - path.stat().st_mtime > KEEP_UNUSED_SECONDS:
                path.unlink()

    def _signed(self, claim: str) -> str:
        return f"{claim}.{hmac.new(self._secret, claim.encode(), 'sha256').hexdigest()}"
