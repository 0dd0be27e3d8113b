"""What the shell commands print. A guest's text never gets to steer the terminal."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LAYOUT = "\n\t"


def printable(text: str, *, keep: str = "") -> str:
    return _CONTROL.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return printable(text.replace("\r\n", "\n"), keep=_LAYOUT)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def print_result(value: object, plain: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    elif plain:
        print(plain)


def print_failures(messages: Sequence[str]) -> int:
    """Return the exit status."""
    for message in messages:
        print(f"keiki: {printable(message)}", file=sys.stderr)
    return 1 if messages else 0


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [head, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(head) - 1)]
    lines = ("  ".join(map(str.ljust, row, [*widths, 0])).rstrip() for row in cells)
    print("\n".join(lines))


def label(metadata: Mapping[str, str]) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in metadata.items()))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def time_until(moment: str) -> str:
    return _span((datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds())


def time_since(moment: str) -> str:
    return _span((datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds())


def _span(seconds: float) -> str:
    if seconds > 1000 * 365 * 86400:
        return "never"
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
