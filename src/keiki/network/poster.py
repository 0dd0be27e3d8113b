"""Posts to a URL that a client chose, dialling only what the perimeter permits."""

import asyncio
import socket
import ssl
from collections.abc import Mapping

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from keiki.errors import KeikiError
from keiki.network.perimeter import Perimeter
from keiki.network.policy import is_range

TIMEOUT_SECONDS = 10


class PostError(KeikiError):
    """No answer came."""


def client_context(trusted_certificates: str) -> ssl.SSLContext:
    """Trusts the host's authorities, and the operator's."""
    context = ssl.create_default_context()
    if trusted_certificates:
        context.load_verify_locations(cadata=trusted_certificates)
    context.set_alpn_protocols(["http/1.1"])
    return context


class Poster:
    def __init__(self, perimeter: Perimeter, trusted_certificates: str) -> None:
        self._perimeter = perimeter
        connector = aiohttp.TCPConnector(
            resolver=_Resolver(perimeter), ssl=client_context(trusted_certificates), limit=0
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "Keiki", "Content-Type": "application/json"},
            auto_decompress=False,
        )

    async def post_json(self, url: str, headers: Mapping[str, str], body: bytes) -> int:
        """The answer's status. A redirect is not followed. Raises ForbiddenError or PostError."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                target = URL(url, encoded=True)
                if is_range(host := target.raw_host or ""):  # aiohttp asks no resolver for these
                    await self._perimeter.resolve(host)
                posting = self._session.post(
                    target, data=body, headers=headers, allow_redirects=False
                )
                async with posting as response:
                    return response.status
        except TimeoutError:
            raise PostError(f"No answer came in {TIMEOUT_SECONDS} s") from None
        except aiohttp.ClientResponseError:
            raise PostError("The answer was not HTTP") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise PostError(str(error)[:300] or type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()


class _Resolver(AbstractResolver):
    def __init__(self, perimeter: Perimeter) -> None:
        self._perimeter = perimeter

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in await self._perimeter.resolve(host)
        ]

    async def close(self) -> None:
        """It holds nothing."""
