"""IDs that both dialects accept: 8 random bytes as 13 characters of lowercase base32hex."""

import base64
import secrets


def new_id() -> str:
    return base64.b32hexencode(secrets.token_bytes(8))[:13].decode().lower()


def new_token() -> str:
    return secrets.token_hex(32)


def same_secret(given: str, known: str) -> bool:
    """Compare in constant time. `given` is a client's text, so it may hold anything."""
    return given.isascii() and secrets.compare_digest(given, known)
