"""Signatures of upload and download URLs."""

import base64
import hashlib
import hmac
from dataclasses import dataclass
from typing import Literal

Operation = Literal["read", "write"]


@dataclass(frozen=True)
class Grant:
    """What one signed URL allows. Absent parameters are signed as empty strings."""

    path: str
    operation: Operation
    username: str
    expiration: int | None

    def signature(self, token: str) -> str:
        fields = [self.path, self.operation, self.username, token]
        if self.expiration is not None:
            fields.append(str(self.expiration))
        digest = hashlib.sha256(":".join(fields).encode(errors="surrogatepass")).digest()
        return "v1_" + base64.b64encode(digest).decode().rstrip("=")

    def signed_by(self, token: str, signature: str) -> bool:
        given = signature.encode(errors="surrogatepass")
        return hmac.compare_digest(self.signature(token).encode(), given)
