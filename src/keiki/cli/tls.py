"""The name that clients know the server by, and the certificate that proves it."""

import hashlib
import logging
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from keiki.errors import HostError, InvalidError
from keiki.network.policy import host_pattern, is_range

_LOCAL_DOMAIN = "keiki.localhost"  # No client accepts a wildcard right under a top-level name.
_PORT_SUFFIX = re.compile(r"(.*?)(:[0-9]{1,5})?", re.DOTALL)
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MAX_BUNDLE_BYTES = 2 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    name: str = "localhost"
    port_suffix: str = ""
    """The port that clients use, if the operator gave one with the domain."""
    context: ssl.SSLContext | None = None
    authority_file: str | None = None
    """A bundle for clients, with the local authority in it."""

    def domain(self, port: int) -> str:
        usual = 443 if self.context else 80
        return self.name + (self.port_suffix or ("" if port == usual else f":{port}"))


def make_site(
    data_dir: Path, domain: str | None, tls: bool, certificate: Path | None, key: Path | None
) -> Site:
    if key and not certificate:
        raise InvalidError("--tls-key needs --tls-cert.")
    if certificate and not domain:
        raise InvalidError("--tls-cert needs --domain: the name below which it is a wildcard.")
    if not (domain or tls):
        return Site()
    name, suffix = _split(domain or _LOCAL_DOMAIN)
    if certificate:
        return Site(name, suffix, _RenewedContext(certificate, key).context)
    if not tls:
        return Site(name, suffix)

    from keiki.network.authority import Authority

    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    authority = Authority(data_dir / f"authority-{digest}.pem", f"Keiki for {name}", [name])
    # Clients must read it, and only root can enter the data folder.
    bundle = data_dir.with_name(f"{data_dir.name}-ca.pem")
    _publish(bundle, authority.certificate + host_certificates())
    return Site(name, suffix, authority.server_context([name, f"*.{name}"]), str(bundle))


def host_certificates() -> str:
    """The authorities that this host trusts, in PEM."""
    places = filter(None, (ssl.get_default_verify_paths().cafile, *_BUNDLES))
    if (path := next(filter(Path.is_file, map(Path, places)), None)) is None:
        raise HostError("This host has no CA bundle.", hint="Name one in SSL_CERT_FILE.")
    if path.stat().st_size > _MAX_BUNDLE_BYTES:
        raise HostError(f"The CA bundle {path} is larger than {_MAX_BUNDLE_BYTES} bytes.")
    return "".join(f"{each}\n" for each in _PEM.findall(path.read_text(errors="replace")))


def _split(domain: str) -> tuple[str, str]:
    match = _PORT_SUFFIX.fullmatch(domain.strip())
    assert match
    try:
        name = host_pattern(match[1])
    except InvalidError:
        name = ""
    if not name or "*" in name or is_range(name):
        raise InvalidError(f"--domain {domain!r} is not a name such as sandboxes.example.com.")
    return name, match[2] or ""


def _publish(path: Path, text: str) -> None:
    try:
        path.unlink(missing_ok=True)  # The folder above may be open to others' symbolic links.
        with path.open("x") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)
    except OSError as error:
        raise HostError(f"Cannot write {path}: {error.strerror}") from None


class _RenewedContext:
    """Takes up a renewed certificate at the next handshake."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        self._files = certificate, key or certificate
        try:
            self._version = self._look()
            self.context = self._current = self._load()
        except OSError as error:
            raise InvalidError(
                f"Cannot use the certificate {certificate} with the key {self._files[1]}: {error}",
                hint="Give a PEM chain and its unencrypted PEM key.",
            ) from None
        self.context.sni_callback = self._choose

    def _look(self) -> list[int]:
        return [path.stat().st_ctime_ns for path in self._files]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(*self._files, password="")
        return context

    def _choose(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, first: ssl.SSLContext
    ) -> None:
        try:
            if (version := self._look()) != self._version:
                self._version = version
                self._current = self._load()
        except OSError as error:
            log.warning("Keeping the old certificate, since the new one fails: %s", error)
        connection.context = self._current
