"""What the host's own failures leave: a power cut, and its out-of-memory killer."""

import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from keiki.engine.container.pool import Pool, make_image
from keiki.store import Batch, Database, StateTables
from tests.durability import support
from tests.harness import wait_until

CAP_SYS_RESOURCE = 24


@contextmanager
def mounted(image):
    (folder := image.with_suffix(".mounted")).mkdir(exist_ok=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def test_a_running_sandboxs_record_reaches_the_disk_unasked(data_dir):
    disk, copy = data_dir / "disk", data_dir / "copy"
    subprocess.run(["mkfs.ext4", "-q", disk, "16M"], check=True)

    def after_a_power_cut():
        subprocess.run(["cp", "--reflink", disk, copy], check=True)
        with mounted(copy) as folder, closing(sqlite3.connect(folder / "keiki.db")) as database:
            return database.execute("select id from sandboxes").fetchall()

    with mounted(disk) as folder, closing(Database(folder)) as database:
        row = {"id": "a", "team_id": "t", "state": "running", "changed_at": 0}
        StateTables(database).apply(Batch(sandboxes={"a": row}))
        # The kernel by itself would write it after 30 s.
        assert wait_until(after_a_power_cut, timeout=20) == [("a",)]


def test_blocks_that_no_file_owns_go_back_to_the_disk(data_dir):
    make_image(image := data_dir / "pool.xfs")
    with mounted(image) as folder:  # Without `discard` they stay, as after a crash.
        with (folder / "file").open("wb") as file:
            file.write(b"x" * (32 << 20))
            os.fsync(file)
        (folder / "file").unlink()
    before = image.stat().st_blocks * 512
    (pool := Pool(data_dir)).open()
    pool.close()
    assert image.stat().st_blocks * 512 < before - (30 << 20)


def test_the_oom_killer_spares_the_server_and_its_zygotes_and_no_guest(keeper, client):
    capabilities = Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0]
    if not int(capabilities, 16) >> CAP_SYS_RESOURCE & 1:
        pytest.skip("lowering a score takes CAP_SYS_RESOURCE")

    def scores(pids):
        return {int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids}

    source, _ = client.witness()
    client.fork(source)
    assert scores([keeper.pid, *support.helpers(keeper)]) == {-1000}
    assert scores(support.guests(keeper)) == {0, 1000}
