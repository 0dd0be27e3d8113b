"""Image names, read as Docker reads them."""

import ipaddress
import re
from dataclasses import dataclass

from keiki.errors import InvalidError

DEFAULT_REGISTRY = "docker.io"

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_REGISTRY = re.compile(rf"(?P<host>{_LABEL}(?:\.{_LABEL})*)(?::(?P<port>[0-9]{{1,5}}))?")
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = re.compile(
    rf"(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_MAX_LENGTH = 512


@dataclass(frozen=True)
class Reference:
    host: str
    port: int | None
    repository: str
    version: str
    """`:<tag>` or `@<digest>`."""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        text = text.strip()
        registry, slash, rest = text.partition("/")
        if not (slash and ("." in registry or ":" in registry or registry == "localhost")):
            registry, rest = DEFAULT_REGISTRY, text
        if registry == f"index.{DEFAULT_REGISTRY}":
            registry = DEFAULT_REGISTRY
        if registry == DEFAULT_REGISTRY and "/" not in rest:
            rest = f"library/{rest}"
        where = len(text) <= _MAX_LENGTH and _REGISTRY.fullmatch(registry.lower())
        if not (where and (what := _REST.fullmatch(rest)) and 0 < int(where["port"] or 1) < 65536):
            raise InvalidError(
                f"{text[:200]!r} is not an image's name",
                hint="Write [registry/]repository[:tag][@digest], with a lowercase repository.",
            )
        version = f"@{what['digest']}" if what["digest"] else f":{what['tag'] or 'latest'}"
        port = int(where["port"]) if where["port"] else None
        return cls(where["host"], port, what["repository"], version)

    @property
    def registry(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{self.version}"
