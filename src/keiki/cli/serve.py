import errno
import ipaddress
import socket
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from keiki.cli.options import DEFAULT_DATA_DIR, DataDir
from keiki.cli.setup import require_root
from keiki.errors import HostError, InvalidError

Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]


def serve(
    *,
    config: Path | None = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    host: str = "127.0.0.1",
    port: Port = 3000,
    crucible_port: Port = 7878,
    max_sandboxes: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 4096,
    base_packages: Annotated[tuple[str, ...], Parameter(negative=())] = (),
    spares: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=64))] = 2,
    max_memory_mib: Annotated[int | None, Parameter(validator=validators.Number(gte=64))] = None,
    no_auth: Annotated[bool, Parameter(negative=())] = False,
    allow_private: Annotated[tuple[str, ...], Parameter(negative=())] = (),
    on_stop: Literal["keep", "pause", "kill"] = "keep",
    trust_host_cas: Annotated[bool, Parameter(negative=())] = False,
    domain: str | None = None,
    tls: Annotated[bool, Parameter(negative=())] = False,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    allow_plaintext: Annotated[bool, Parameter(negative=())] = False,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
    log_format: Literal["text", "json"] = "text",
) -> None:
    """Run the server until SIGTERM or SIGINT, running `keiki setup` first if it is needed.

    Parameters
    ----------
    config
        A TOML file that sets any of these flags, in place of /etc/keiki/keiki.toml.
    host
        The address that both listeners bind.
    port
        The port of E2B's API. 0 picks a free one.
    crucible_port
        The port of crucible's API. 0 picks a free one.
    max_sandboxes
        How many sandboxes may run at once. Paused ones do not count.
    base_packages
        A Debian package to add to the `base` template. Repeat it for more.
    spares
        How many restored copies to keep ready of each template that is in frequent use.
    max_memory_mib
        The memory that all sandboxes may use, a shared page counting once. By default, the host's.
    no_auth
        Accept requests that have no key. On a loopback address only.
    allow_private
        A private host, address or range to open to sandboxes, such as a mirror. Repeat it for more.
    on_stop
        What becomes of running sandboxes when the server stops. The next one adopts those kept.
    trust_host_cas
        Make sandboxes trust the certificate authorities that this host does.
    domain
        The name below which clients find the API and sandboxes' ports.
    tls
        Serve TLS with a certificate from a local authority.
    tls_cert
        Serve TLS with this PEM chain, a wildcard for the domain.
    tls_key
        That certificate's PEM key, unless the same file holds it.
    allow_plaintext
        Listen beyond loopback without TLS, as behind a proxy that adds it.
    log_level
        The least severe messages to write to standard error.
    log_format
        With json, each line of the log is one object.
    """
    require_root()
    family, ip = _resolve(host)
    if no_auth and not ipaddress.ip_address(ip).is_loopback:
        raise InvalidError(
            f"--no-auth would let anyone who can reach {host} run code here.",
            hint="Leave out --no-auth, or use --host 127.0.0.1.",
        )
    if not (tls or tls_cert or allow_plaintext or ipaddress.ip_address(ip).is_loopback):
        raise InvalidError(
            f"Without TLS, keys sent to {host} would cross the network in the clear.",
            hint="Add --tls or --tls-cert, or --allow-plaintext if the network is private.",
        )

    # Binding comes first so that a busy port is reported before a long set-up, not after it.
    with (
        _listen(family, ip, port, "--port") as e2b,
        _listen(family, ip, crucible_port, "--crucible-port") as crucible,
    ):
        from keiki.cli import daemon, logs
        from keiki.cli.tls import host_certificates, make_site
        from keiki.core import Settings
        from keiki.network import Perimeter

        logs.configure(log_level, log_format)
        settings = Settings(
            max_memory_mib=max_memory_mib,
            max_sandboxes=max_sandboxes,
            base_packages=base_packages,
            spares=spares,
            on_stop=on_stop,
            no_auth=no_auth,
            publish_host=ip,
            perimeter=Perimeter(allow_private),
            trusted_certificates=host_certificates() if trust_host_cas else "",
        )
        data_dir = make_folder(data_dir)
        site = make_site(data_dir, domain, tls, tls_cert, tls_key)
        daemon.run(data_dir, settings, site, e2b, crucible)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise InvalidError(f"--host {host!r} is not an address or a known name: {error}") from None
    family, _, _, _, address = min(found)  # IPv4 if there is a choice, as every client has it.
    return family, str(address[0])


def _listen(family: socket.AddressFamily, ip: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((ip, port), family=family, dualstack_ipv6=ip == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise HostError(
                f"Port {port} on {ip} is in use.",
                hint=f"Stop what listens there, or choose another with {flag}.",
            ) from None
        raise HostError(
            f"Cannot listen on {ip}: {error.strerror}", hint="Give --host an address of this host."
        ) from None


def make_folder(data_dir: Path) -> Path:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise HostError(
            f"Cannot make the data folder {data_dir}: {error.strerror}",
            hint="Choose another with --data-dir.",
        ) from None
    return data_dir.resolve()
