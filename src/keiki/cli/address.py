"""Where a data folder's server listens, in a file that counts only while that server lives."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from keiki.errors import ConflictError, ForbiddenError, NotFoundError

FORMAT = 1
_FILE = "server.json"


@dataclass(frozen=True)
class Address:
    e2b_url: str
    crucible_url: str
    domain: str
    authority_file: str | None = None

    def environment(self, key: str) -> dict[str, str]:
        """What points E2B's and crucible's clients here."""
        # With TLS the SDK needs only the domain. Without, a volume URL left unset would have it
        # send this key to E2B's own service.
        urls = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")
        trust = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
        return {
            **dict.fromkeys(() if self.e2b_url.startswith("https:") else urls, self.e2b_url),
            **(dict.fromkeys(trust, self.authority_file) if self.authority_file else {}),
            "E2B_DOMAIN": self.domain,
            "E2B_API_KEY": key,
            "CRUCIBLE_ADDR": self.crucible_url,
            "CRUCIBLE_TOKEN": key,
        }


@contextmanager
def announce(data_dir: Path, address: Address) -> Iterator[None]:
    """The file's lock goes with the process, so one that was killed misleads nobody."""
    draft = data_dir / f"{_FILE}.new"
    with draft.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        json.dump({"format": FORMAT, **asdict(address)}, file)
        file.flush()
        path = draft.replace(data_dir / _FILE)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find_server(data_dir: Path) -> Address:
    absent = NotFoundError(
        f"No server is ready on the data folder {data_dir}.",
        hint="Start one with `keiki serve`, or give its folder with --data-dir.",
    )
    try:
        file = (data_dir / _FILE).open()
    except (FileNotFoundError, NotADirectoryError):
        raise absent from None
    except PermissionError:
        raise ForbiddenError(f"Only root can read {data_dir}.", hint="Run it with sudo.") from None
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            fields = json.load(file)
        else:
            raise absent
    if fields.pop("format") != FORMAT:
        raise ConflictError("The server is another version of Keiki.", hint="Restart it.")
    return Address(**fields)
