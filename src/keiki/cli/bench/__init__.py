"""`keiki bench`: times Keiki through its API, each figure beside a baseline from the same run."""

import asyncio
import importlib
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from keiki.cli import daemon
from keiki.cli.bench import report
from keiki.cli.bench.figures import Row
from keiki.cli.bench.rig import Rig, leave_host_network
from keiki.cli.setup import require_root
from keiki.errors import InvalidError
from keiki.images import Images

# Each names a module of this package that has `async def rows(rig) -> AsyncIterator[Row]`.
GROUPS = (
    "fork",
    "memory",
    "workloads",
    "lifecycle",
    "branching",
    "transfer",
    "network",
    "templates",
)


def bench(
    *groups: str,
    runs: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 5,
    json: Path | None = None,
    chart: Path | None = None,
    scratch: Path = Path("/var/tmp"),
) -> None:
    """Time Keiki on a server of its own, beside plain CRIU and other baselines.

    Parameters
    ----------
    groups
        Which to run. All by default.
    runs
        How often to repeat the slowest rows. Quicker rows repeat more often.
    json
        Write every sample to this file.
    chart
        Draw the times into this SVG file.
    scratch
        Where the temporary data folders go.
    """
    if unknown := set(groups) - set(GROUPS):
        raise InvalidError(f"There is no group {min(unknown)!r}.", hint=f"Use: {' '.join(GROUPS)}")
    require_root()
    images = daemon.prepare_process()
    modules = [importlib.import_module(f"{__name__}.{group}") for group in groups or GROUPS]
    for module in modules:
        if prepare := getattr(module, "prepare", None):  # while there is a network to fetch from
            prepare()
    leave_host_network()

    async def run(folder: Path, images: Images) -> list[Row]:
        rows = []
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, signal.raise_signal, signal.SIGINT
        )
        async with Rig.open(folder, images, runs) as rig:
            for module in modules:
                async for row in module.rows(rig):
                    print(report.line(row), file=sys.stderr)
                    rows.append(row)
                await rig.clear()
        return rows

    with tempfile.TemporaryDirectory(prefix="keiki-bench-", dir=scratch) as folder:
        rows = asyncio.run(run(Path(folder), images))
    report.show(rows)
    if json:
        json.write_text(report.as_json(rows, images.criu.version))
    if chart:
        chart.write_text(report.as_chart(rows))
