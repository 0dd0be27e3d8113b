import asyncio
import time
from pathlib import Path

import pytest

from keiki.core.agent import Command
from keiki.engine.container import guest_processes, limits
from keiki.engine.container.cgroups import Cgroup
from keiki.errors import EngineError
from tests.harness.waiting import eventually

EXHAUST = {
    "Out of memory": "python3 -Sc 'b\"x\" * (1 << 29)'",
    "Too many processes": "(for i in $(seq 99); do sleep 99 & done)",
    "Disk full": 'python3 -Sc \'import time\nf = open("/big", "wb")\n'
    "for _ in range(400): f.write(bytes(1 << 20)); time.sleep(0.01)'",
}


@pytest.mark.parametrize("cause", EXHAUST)
async def test_one_of_five_forks_exhausts_something_and_spins(new_guest, cause):
    source = await new_guest(memory_mib=96, disk_mib=16)
    offender, *siblings = await source.fork(5)
    async with await offender.agent.start(
        Command(["sh", "-c", f"{EXHAUST[cause]}; while :; do :; done"])
    ) as process:
        await offender.event(cause)
        assert await offender.is_alive(process.pid)
        assert (await offender.agent.stat("/etc")).name == "etc"
        for other in source, *siblings:
            await other.sh("head -c 4M /dev/zero > /mine")
            assert other.events == []


async def test_a_guest_gets_no_more_cpu_than_it_has(new_guest):
    guest = await new_guest()
    before, started = await guest.machine.usage(), time.monotonic()
    spin = "import os, time\nos.sched_setaffinity(0, range(999))\nwhile time.process_time() < .4: 0"
    await asyncio.gather(*(guest.python(spin) for _ in range(3)))
    spent = (await guest.machine.usage()).cpu_seconds - before.cpu_seconds
    assert 1.2 <= spent <= time.monotonic() - started + 0.25  # it may start with a period's worth


async def test_inotify_instances_are_not_taken_from_a_neighbour(new_guest):
    greedy, neighbour = await new_guest(), await new_guest()
    take = "import ctypes; libc = ctypes.CDLL(None); got = sum(libc.inotify_init() > 0 for _ in {})"
    assert await greedy.tell(await greedy.start_python(), take.format("range(9000)"))
    assert await neighbour.python(take.format("range(50)") + "; print(got)") == "50"


async def test_idle_guests_are_not_looked_at(engine, new_guest, monkeypatch):
    monkeypatch.setattr(limits, "_TRUSTED_SECONDS", 0)
    monkeypatch.setattr(limits, "_TRUSTED_PER_SECOND_SPENT", 0)
    idle, busy = await new_guest(), await new_guest()
    await idle.machine.usage()
    await eventually(lambda: idle.machine._limits not in engine._host.watcher._active)
    asked, cpu_seconds = [], Cgroup.cpu_seconds
    monkeypatch.setattr(Cgroup, "cpu_seconds", lambda self: asked.append(self) or cpu_seconds(self))
    await busy.machine.usage()
    await eventually(lambda: asked.count(engine._host.cgroup) >= 3)
    assert asked.count(idle.machine.berth.cgroup) <= 1
    await idle.run("for i in $(seq 99); do sleep 9 >&- 2>&- & done")
    await idle.event("Too many processes")


async def test_guests_together_leave_the_host_some_pids(engine):
    most = int(engine._host.cgroup._read("pids", "pids.max"))
    assert 0 < most <= 0.75 * int(Path("/proc/sys/kernel/pid_max").read_text())


async def test_a_guest_too_large_to_dump_is_refused(new_guest, monkeypatch):
    guest = await new_guest()
    python = await guest.start_python()
    assert await guest.tell(python, "[os.dup(0) for _ in range(600)]")
    monkeypatch.setattr(guest_processes, "MAX_DESCRIPTORS", 500)
    with pytest.raises(EngineError, match="500 open descriptors"):
        await guest.fork()
    assert await guest.tell(python, "os.closerange(10, 999)")
    await guest.sh('python3 -Sc \'import os\nfor _ in range(600): os.mkdir("d"); os.chdir("d")\'')
    with pytest.raises(EngineError, match="nested more than 512 deep"):
        await guest.fork()
    assert await guest.tell(python, "pass")
