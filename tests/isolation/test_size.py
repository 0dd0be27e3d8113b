"""Programs size their thread pools and caches by what the sandbox says it has."""

import os

import pytest

from keiki.core.agent import Command
from tests.harness.waiting import eventually


async def free(guest):
    """Total and used, in MiB."""
    return tuple(map(int, (await guest.sh("free -m")).splitlines()[1].split()[1:3]))


async def test_free_shows_the_size_of_each_guest(either_guest, new_guest):
    larger = await new_guest(memory_mib=300)
    assert [(await free(guest))[0] for guest in (either_guest, larger)] == [192, 300]
    assert (await either_guest.run("echo > /proc/meminfo")).exit.code != 0


async def test_a_copy_sees_its_own_use_also_through_an_open_descriptor(new_guest):
    source = await new_guest()
    python = await source.start_python()
    assert await source.tell(python, "held = fill(50); fd = os.open('/proc/meminfo', 0)")
    (copy,) = await source.fork()
    assert await copy.tell(python, "more = fill(60)")

    async def uses(guest, mib):
        return mib <= (await free(guest))[1] < mib + 30

    await eventually(lambda: uses(copy, 110))
    await eventually(lambda: uses(source, 50))
    assert await copy.tell(python, "assert int(os.read(fd, 999).split()[7]) < 90 << 10")


async def test_nproc_shows_the_cpus_of_each_guest(either_guest, new_guest):
    cores = len(os.sched_getaffinity(0))
    assert await either_guest.sh("nproc") == "1"
    assert await (await new_guest(cpus=cores)).sh("nproc") == str(cores)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no core to move to")
async def test_busy_guests_are_moved_apart(new_guest):
    guests = [await new_guest(), await new_guest()]
    cores = os.sched_getaffinity(0)
    for guest in guests:
        guest.machine._limits.seat.move({min(cores)})
        async with await guest.agent.start(Command(["sh", "-c", "while :; do :; done"])):
            pass

    def apart():
        first, second = (os.sched_getaffinity(guest.machine.pid) for guest in guests)
        return first != second

    await eventually(apart)
