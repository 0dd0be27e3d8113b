"""A write that a volume accepts reaches the disk, however little room the data disk has."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from e2b import Sandbox

from keiki.engine.container.pool import RESERVE_BYTES
from tests.e2b.support import keyless, output
from tests.harness import wait_until

MIB = 1 << 20
REWRITE = "dd if=/dev/zero of=/data/file bs=1M count=96 conv=notrunc,fsync status=none 2>&1; true"
SCATTER = """
import errno, os
fd, blocks = os.open("/data/sparse", os.O_RDWR | os.O_CREAT), 0
try:
    while True:
        os.pwrite(fd, b"x" * 4096, blocks << 22)
        blocks += 1
except OSError as error:
    assert error.errno == errno.ENOSPC
os.fsync(fd)
os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
assert all(os.pread(fd, 1, block << 22) == b"x" for block in range(blocks))
print(blocks)
"""


@contextmanager
def data_disk_with(server, room):
    """Leave that much beyond the reserve. The pool is sparse, so this takes no real disk."""
    pool = Path(f"/proc/{server.pid}/root{server.data_dir}/pool")
    with tempfile.TemporaryFile(dir=pool) as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(pool).free - RESERVE_BYTES - room)
        yield


@contextmanager
def full_data_disk(server, sandbox):
    """With less left than `REWRITE` writes."""

    def write():
        return output(sandbox, "head -c 4M /dev/zero 2>&1 > /data/new && sync /data/new; true")

    with data_disk_with(server, 64 * MIB - RESERVE_BYTES):
        wait_until(lambda: "No space left" in write(), timeout=20)
        yield
    wait_until(lambda: write() == "", timeout=20)


def test_a_full_data_disk_fails_writes_instead_of_losing_them(server, volume, mounted):
    volume.write_file("/kept", "old")
    with full_data_disk(server, mounted):
        with keyless(server, {"Authorization": f"Bearer {volume.token}"}) as client:
            reply = client.put(f"/volumecontent/{volume.volume_id}/file?path=more", content="x")
        assert reply.status_code == 503 and "data disk" in reply.json()["message"]
        assert mounted.files.read("/data/kept") == "old"
    assert [(each.name, each.size) for each in volume.list("/")] == [("kept", 3), ("new", 4 * MIB)]


def test_space_that_a_guest_reserved_is_there_when_the_data_disk_is_full(server, mounted):
    output(mounted, "fallocate --posix -l 96M /data/file && sync /data/file")
    with full_data_disk(server, mounted):
        assert output(mounted, REWRITE) == ""
    assert "not supported" in output(mounted, "fallocate -l 1G /data/more 2>&1; true")


def test_a_clone_takes_its_room_at_once(server, name, volume, mounted):
    def clone():
        return server.crucible.post(f"/volumes/{name}/clone", json={"to": f"{name}-2"})

    digest = output(mounted, "head -c 96M /dev/urandom | tee /data/file | md5sum; sync /data/file")
    with data_disk_with(server, 48 * MIB):
        assert (reply := clone()).status_code == 503 and "data disk" in reply.text
    wait_until(lambda: clone().status_code == 201)
    copy = Sandbox.create(volume_mounts={"/data": f"{name}-2"})
    assert output(copy, "md5sum < /data/file") == digest
    with full_data_disk(server, mounted):
        assert output(mounted, REWRITE) == output(copy, REWRITE) == ""


def test_scattered_writes_that_fill_a_volume_are_all_kept(server, name):
    server.api.post("/volumes", json={"name": name, "sizeBytes": 32 * MIB}).raise_for_status()
    sandbox = Sandbox.create(volume_mounts={"/data": name})
    sandbox.files.write("scatter.py", SCATTER)
    assert int(output(sandbox, "python3 scatter.py")) > 2000
