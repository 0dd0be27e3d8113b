"""The benchmark's rows as a table, as JSON and as a chart."""

import html
import json
import math
import platform
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keiki.cli.bench.figures import Row, cores

FORMAT = 1

_COLUMNS = ("", "Median", "p99", "Runs", "CPU", "Floor", "Baseline", "Ratio", "Target")
_LABELS, _BARS, _LINE = 400, 400, 30


def _figure(value: float, unit: str = "s") -> str:
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _cells(row: Row) -> list[str]:
    ours, theirs = row.keiki, row.baseline
    target = _figure(row.limit, row.unit) if row.limit else row.target and f"{row.target:g}"
    return [
        row.name,
        _figure(ours.median, row.unit),
        _figure(ours.p99, row.unit),
        str(len(ours.values)),
        _figure(ours.cpu_seconds / len(ours.values)) if ours.cpu_seconds else "",
        _figure(row.floor) if row.floor else "",
        f"{_figure(theirs.median, row.unit)}, {row.against}" if theirs else "",
        "" if row.ratio is None else f"{row.ratio:.{2 if row.ratio >= 0.1 else 3}f}",
        f"{target} {'met' if row.met else 'missed'}" if target else "",
    ]


def line(row: Row) -> str:
    name, median, *_, baseline, _, _ = _cells(row)
    return f"{name}: {median}" + (f" ({baseline})" if baseline else "")


def show(rows: Sequence[Row]) -> None:
    table = Table(*_COLUMNS, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(Text, _cells(row)))
    console = Console()
    console.width = console.width if console.is_terminal else 250
    console.print(table)


def as_json(rows: Sequence[Row], criu_version: str) -> str:
    host = {"kernel": platform.release(), "cores": cores(), "criu": criu_version}
    described = [
        asdict(row)
        | {"median": row.keiki.median, "p99": row.keiki.p99, "ratio": row.ratio, "met": row.met}
        for row in rows
    ]
    return json.dumps({"format": FORMAT, "host": host, "rows": described}, indent=1) + "\n"


def as_chart(rows: Sequence[Row]) -> str:
    """Each row's pair of bars has a scale of its own, since the times span four decades."""
    parts, top = [], 10
    for row in rows:
        if not row.baseline:
            continue
        name = html.escape(row.name)
        pair = (
            (row.keiki.median, "#0b7285", ""),
            (row.baseline.median, "#adb5bd", f", {row.against}"),
        )
        parts.append(f'<text x="{_LABELS - 10}" y="{top + 17}" text-anchor="end">{name}</text>')
        for index, (value, colour, note) in enumerate(pair):
            width = math.ceil(_BARS * max(value, 0) / max(row.keiki.median, row.baseline.median))
            y, label = top + 13 * index, html.escape(_figure(value, row.unit) + note)
            parts.append(
                f'<rect x="{_LABELS}" y="{y}" width="{width}" height="12" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{_LABELS + width + 5}" y="{y + 10}" font-size="11">{label}</text>'
            )
        top += _LINE + 4
    size = f'width="{_LABELS + _BARS + 220}" height="{top + 5}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
