"""Encrypts what must not be readable from the database: AES-256-GCM under a key file."""

import base64
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from keiki.errors import HostError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_FORMAT = "v1:"
_KEY_BYTES = 32
_NONCE_BYTES = 12


class Vault:
    """A sealed value opens only for its `owner`, so that rows cannot be swapped."""

    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file

    def seal(self, value: str, owner: str) -> str:
        if not os.path.lexists(self._key_file):
            self._make_key()
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, value.encode(), owner.encode())
        return _FORMAT + base64.b64encode(sealed).decode()

    def open(self, sealed: str, owner: str) -> str:
        from cryptography.exceptions import InvalidTag

        if not sealed.startswith(_FORMAT):
            raise HostError("The value was encrypted by a newer Keiki", hint="Upgrade Keiki.")
        data = base64.b64decode(sealed.removeprefix(_FORMAT))
        nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
        try:
            return self._cipher.decrypt(nonce, rest, owner.encode()).decode()
        except InvalidTag:
            raise HostError(
                f"The value was encrypted with another key than {self._key_file.name}",
                hint="Put that key back and restart the server, or set the value again.",
            ) from None

    @cached_property
    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            key = bytes.fromhex(self._key_file.read_text("utf-8-sig"))
        except OSError as error:
            raise HostError(f"Cannot read {self._key_file}: {error.strerror}") from None
        except ValueError:
            key = b""
        if len(key) != _KEY_BYTES:
            raise HostError(f"{self._key_file} must hold {2 * _KEY_BYTES} hexadecimal digits")
        return AESGCM(key)

    def _make_key(self) -> None:
        """The key must be on the disk before any row that needs it."""
        vars(self).pop("_cipher", None)
        draft = self._key_file.with_suffix(".new")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                print(os.urandom(_KEY_BYTES).hex(), file=file, flush=True)
                os.fsync(file.fileno())
            draft.rename(self._key_file)
            folder = os.open(self._key_file.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise HostError(f"Cannot create {self._key_file}: {error.strerror}") from None
