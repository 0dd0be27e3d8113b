"""JSON through the C accelerator alone, because importing `json` brings in `re` and `enum`."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Options:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_accelerator: Any = _json
_scan = _accelerator.make_scanner(_Options)
_write = _accelerator.make_encoder(
    None, None, _accelerator.encode_basestring, None, ":", ",", False, False, False
)


def decode(data: bytes) -> Any:
    return _scan(data.decode(), 0)[0]


def encode(value: object) -> bytes:
    """Bytes of a file name that are not UTF-8 become question marks."""
    return "".join(_write(value, 0)).encode(errors="replace")
