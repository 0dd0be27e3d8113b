"""What the platform API and envd both put on the wire."""

from datetime import UTC, datetime

from pydantic import BaseModel

ENVD_VERSION = "0.6.13"
"""Clients decide by this which of envd's features they may use."""
MIB = 1 << 20


class Error(BaseModel):
    code: int
    message: str
    error_code: str | None = None


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
