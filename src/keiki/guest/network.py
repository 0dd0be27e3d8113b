"""The guest's files that networking needs: where to ask for names, and whom to trust."""

from __future__ import annotations

import os

from keiki.guest.accounts import read_small

TYPE_CHECKING = False
if TYPE_CHECKING:
    from keiki.guest.session import Call

_RESOLVER = "/etc/resolv.conf"
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_EXTRA = "/usr/local/share/ca-certificates/keiki.crt"
"""update-ca-certificates keeps what is here when it rebuilds the bundle."""
# These programs carry a bundle of their own.
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
_START, _END = b"# Added by Keiki: ", b"# End of Keiki's\n"
_BEGIN_PEM, _END_PEM = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


def set_nameserver(address: str) -> None:
    if os.path.islink(_RESOLVER):  # To the file of a service that does not run here
        os.unlink(_RESOLVER)
    _replace(_RESOLVER, f"nameserver {address}\n".encode())


class Trust:
    """Authorities from the daemon, kept as one marked block of the system's bundle."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.digest = "unknown" if os.path.exists(_EXTRA) else ""

    async def replace(self, call: Call, *, certificates: str, digest: str) -> object:
        path = os.path.realpath(next(filter(os.path.exists, _BUNDLES), _BUNDLES[0]))
        before, _, rest = read_small(path).partition(_START)
        bundle = before + rest.partition(_END)[2]
        # Each repeat would slow down every TLS client's start.
        known = set(_bodies(bundle))
        added = [text for body, text in _bodies(certificates.encode()).items() if body not in known]
        block = b"".join((_START, digest.encode(), b"\n", *added, _END)) if added else b""
        try:
            if block or rest:
                _replace(path, bundle.rstrip(b"\n") + b"\n" + block)
            if block:
                _replace(_EXTRA, block)
            elif os.path.lexists(_EXTRA):
                os.unlink(_EXTRA)
        except OSError as error:
            return [f"Could not add certificates to {path}: {error.strerror}"]
        self.variables = dict.fromkeys(_VARIABLES if digest else (), path)
        self.digest = digest
        return []


def _bodies(pem: bytes) -> dict[bytes, bytes]:
    """Each certificate's text, by its bare base64."""
    texts = (part.partition(_END_PEM)[0] for part in pem.split(_BEGIN_PEM)[1:])
    return {b"".join(text.split()): _BEGIN_PEM + text + _END_PEM + b"\n" for text in texts}


def _replace(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.keiki"
    if os.path.lexists(draft):
        os.unlink(draft)
    with open(draft, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(content)
    os.replace(draft, path)
