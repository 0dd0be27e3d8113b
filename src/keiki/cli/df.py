import json
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table

from keiki.cli import control
from keiki.cli.options import DEFAULT_DATA_DIR, DataDir


def df(
    *,
    as_json: Annotated[bool, Parameter(name="--json", negative="", help="Print JSON.")] = False,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Show what uses memory and disk. A row counts only what it shares with nothing else."""
    report = control.ask(data_dir, "df")
    if as_json:
        print(json.dumps(report, indent=2))
        return
    names = "kind", "id", "team", "state"
    sizes = (Column(name, justify="right") for name in ("memory", "disk"))
    table = Table(
        *(Column(name, overflow="fold") for name in names), *sizes, box=None, pad_edge=False
    )
    for item in report["items"]:
        cells = (item[name] for name in names)
        table.add_row(*cells, _mib(item["memory_bytes"]), _mib(item["disk_bytes"]))
    Console(markup=False).print(table)
    print(
        f"\nMemory: {_mib(report['memory_used_bytes'])} used, of which"
        f" {_mib(report['memory_shared_bytes'])} shared; {_mib(report['memory_available_bytes'])}"
        " available"
    )
    print(f"Disk: {_mib(report['disk_used_bytes'])} used; {_mib(report['disk_free_bytes'])} free")


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
