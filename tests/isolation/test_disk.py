"""Each test holds with project quotas, where a write fails, and without, where a writer dies."""

import os

import pytest

from keiki.engine.container import disk_use, pool
from tests.harness.waiting import eventually
from tests.isolation.support import MIB

# At most 40 MiB a second, and it gives up at 400 MiB.
WRITER = """
import os, time
fd = os.open({path!r}, os.O_WRONLY | os.O_CREAT)
{then}
for _ in range(400):
    os.write(fd, bytes(1 << 20))
    time.sleep(0.025)
"""


async def fill(guest, path="/big", then=""):
    code = WRITER.format(path=path, then=then).replace("'", '"')
    done = await guest.run(f"exec python3 -Sc '{code}'")
    assert done.exit.signal == 9 or b"No space left" in done.stderr, done


def used(guest):
    return guest.machine._limits._measure_disk()[0] / MIB


@pytest.mark.parametrize("path", ["/big", "/dev/shm/big"])
async def test_a_guest_that_fills_its_disk_is_stopped_and_can_recover(new_guest, path):
    guest = await new_guest(disk_mib=16)
    await fill(guest, path)
    assert "16 MiB" in await guest.event("Disk full")
    await guest.sh(f"rm {path}")
    await eventually(lambda: _can_write(guest, 8))


async def test_a_deleted_file_counts_while_it_is_open(new_guest):
    await fill(await new_guest(disk_mib=16), then="os.unlink('/big')")


async def test_the_limit_covers_inherited_files(new_guest):
    source = await new_guest(disk_mib=256)
    await source.sh("fallocate -l 8M /first; head -c 240M /dev/zero > /second")
    (copy,) = await source.fork()
    assert 240 * MIB <= (await copy.machine.usage()).disk_bytes < 250 * MIB
    await fill(copy)
    assert int(await copy.sh("stat -c %s /big")) < 200 * MIB
    await copy.event("Disk full")
    await copy.sh("rm /big; until rm /second; do sleep 0.05; done")  # XFS frees blocks lazily
    await eventually(lambda: _can_write(copy, 32))


async def test_what_a_copy_replaces_moves_or_deletes_counts_once(new_guest):
    guest = await new_guest()
    await guest.sh("mkdir -p /a/b /c; for f in /a/b/1 /a/2 /c/3; do head -c 8M /dev/zero >$f; done")
    await guest.sh("ln /a/2 /link; truncate -s 1T /sparse")
    for change, mib in (
        ("true", 24),
        ("echo >> /a/b/1; mv /c /a/d", 24),
        ("mv /a /e; rm /link", 24),
        ("rm -r /e/b; mkdir /e/b", 16),
        ("rm /e/d/3", 8),
    ):
        (guest,) = await guest.fork()
        await guest.sh(change)
        assert mib <= used(guest) < mib + 1, change


async def test_a_huge_allocation_does_not_stay(new_guest):
    guest = await new_guest()
    done = await guest.run("fallocate -l 3G /big")
    if b"No space left" not in done.stderr:
        assert "of a 64 MiB disk" in await guest.machine.wait()


async def test_guests_cannot_use_up_the_reserve(new_guest, monkeypatch):
    guest = await new_guest(disk_mib=1024)
    monkeypatch.setattr(pool.Pool, "free_bytes", lambda _: pool.RESERVE_BYTES // 4)
    await fill(guest)
    await guest.event("the server's data disk has no room")


def test_quotas_are_used_where_the_kernel_has_them(sandbox):
    size = int(sandbox.commands.run("df -m --output=size / | tail -1").stdout)
    assert (size == 10240) == os.path.exists("/proc/fs/xfs/xqm")


def test_files_count_at_any_depth_and_links_are_not_followed(tmp_path):
    (upper := tmp_path / "upper").mkdir()
    (tmp_path / "outside").write_bytes(bytes(8 * MIB))
    (upper / "link").symlink_to(tmp_path)
    fd = os.open(upper, os.O_RDONLY)
    for _ in range(520):
        os.mkdir("d", dir_fd=fd)
        fd, outer = os.open("d", os.O_RDONLY, dir_fd=fd), fd
        os.close(outer)
    with open(os.open("deep", os.O_WRONLY | os.O_CREAT, dir_fd=fd), "wb") as file:
        file.write(bytes(4 * MIB))
    os.close(fd)
    assert 6 * MIB <= disk_use.visible_bytes(upper, disk_use.stack_of((tmp_path,))) < 7 * MIB


async def _can_write(guest, mib):
    return (await guest.run(f"head -c {mib}M /dev/zero > /again")).exit.code == 0
