"""A certificate authority of Keiki's own. Importing this is slow, so do it when it is needed."""

import datetime
import os
import ssl
from collections.abc import Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from keiki.errors import HostError
from keiki.network.policy import is_range

_AUTHORITY_DAYS = 3650
_SERVER_DAYS = 825  # The most that Apple's systems accept.
_PEM = serialization.Encoding.PEM


class Authority:
    """Kept in one file, which is made if it is missing. With `only`, it can vouch for no names
    but those and the ones below them, so that trusting it puts nothing else at stake.
    """

    def __init__(self, path: Path, title: str, only: Sequence[str] = ()) -> None:
        if not path.exists():
            _write_secret(path, _new_authority(title, only))
        data = path.read_bytes()
        try:
            key = serialization.load_pem_private_key(data, None)
            self._certificate = x509.load_pem_x509_certificate(data)
        except ValueError:
            raise HostError(f"{path} is damaged.", hint="Delete it to get a new one.") from None
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key
        self.certificate = self._certificate.public_bytes(_PEM).decode()

    def issue(self, names: Sequence[str]) -> bytes:
        """A new key and its server certificate for these names and addresses, in PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(_name("Keiki server"), self._certificate.subject, key, _SERVER_DAYS)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
            .add_extension(_usage(signs_certificates=False), True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(issuer, False)
            .sign(self._key, hashes.SHA256())
        )
        return _private_pem(key) + certificate.public_bytes(_PEM)

    def server_context(self, names: Sequence[str]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self.issue(names))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _new_authority(title: str, only: Sequence[str]) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"{title[:55]} {os.urandom(4).hex()}")
    builder = (
        _builder(name, name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(_usage(signs_certificates=True), True)
    )
    if only:
        no_addresses = [x509.IPAddress(ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
        limits = x509.NameConstraints(list(map(x509.DNSName, only)), no_addresses)
        builder = builder.add_extension(limits, True)
    return _private_pem(key) + builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    end = start + datetime.timedelta(days=days - 1)
    public = key.public_key()
    builder = x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), start, end
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(name: str) -> x509.GeneralName:
    return x509.IPAddress(ip_address(name)) if is_range(name) else x509.DNSName(name)


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    plain = serialization.NoEncryption()
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain)


def _write_secret(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
