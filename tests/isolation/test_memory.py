import pytest

from keiki.engine.container import address_space, memory_use
from keiki.errors import EngineError
from tests.harness.waiting import eventually, wait_until
from tests.isolation.support import MIB

CHILDREN = "[os.fork() or signal.pause() for _ in range(3)]"


async def test_the_kernel_kills_the_offender_and_that_is_reported(new_guest):
    guest = await new_guest(memory_mib=96)
    bystander, offender = await guest.start_python(), await guest.start_python()
    assert await guest.tell(bystander, "held = fill(8)")
    assert not await guest.tell(offender, "held = fill(200)")
    assert "96 MiB" in await guest.event("Out of memory")
    assert await guest.tell(bystander, "pass")
    assert (await guest.machine.usage()).oom_kills == 1


async def test_the_agent_is_spared_even_when_it_is_the_largest(new_guest):
    guest = await new_guest(memory_mib=32, max_processes=1024)
    await guest.run("for i in $(seq 400); do sleep 100 >&- 2>&- & done")
    await guest.event("Out of memory")
    await guest.agent.ping()


async def test_filling_forking_and_filling_again_gains_nothing(new_guest):
    source = await new_guest()
    first, second = await source.start_python(), await source.start_python()
    assert await source.tell(first, "held = fill(130)")
    (copy,) = await source.fork()
    assert await copy.tell(second, "held = fill(90)")
    assert "'python3' was killed" in await copy.event("Out of memory")
    await eventually(lambda: _dead(copy, first))
    assert await copy.tell(second, "pass")
    assert (await copy.machine.usage()).memory_bytes < 130 * MIB
    assert len(copy.events) == 1
    assert await source.tell(first, "pass")


async def test_rewriting_and_sharing_inherited_pages_is_not_growth(new_guest):
    source = await new_guest()
    python = await source.start_python()
    assert await source.tell(python, "held = fill(130)")
    (copy,) = await source.fork()
    assert await copy.tell(python, "rewrite(held)")
    assert 130 * MIB < (await copy.machine.usage()).memory_bytes < 160 * MIB
    assert await copy.tell(python, "sparse = mmap.mmap(-1, 1 << 44, 0x4002); sparse[0] = 1")
    assert await copy.tell(python, CHILDREN)
    assert 130 * MIB < memory_use.exactly(copy.machine.berth.cgroup) < 160 * MIB
    # The event of a later limit shows that the watcher has been here, and started its count.
    await copy.run("for i in $(seq 99); do sleep 9 >&- 2>&- & done")
    await copy.event("Too many processes")
    await eventually(lambda: not copy.machine._limits._memory.running)
    assert await copy.tell(python, "pass")
    assert len(copy.events) == 1


async def test_a_capture_over_the_limit_is_refused(new_guest):
    source = await new_guest()
    python = await source.start_python()
    assert await source.tell(python, "held = fill(130)")
    (copy,) = await source.fork()
    copy.machine._limits.look = lambda _: False  # as if the fork came before the watcher did
    assert await copy.tell(python, "more = fill(90)")
    with pytest.raises(EngineError, match=r"holds 2\d\d MiB of memory, and its limit is 192"):
        await copy.fork()
    assert await copy.tell(python, "pass")


async def test_an_old_kernel_is_spared_the_dump_of_a_vast_reservation(new_guest, monkeypatch):
    monkeypatch.setattr(address_space, "_kernel_scans_pages", lambda: False)
    guest = await new_guest()
    python = await guest.start_python()
    assert await guest.tell(python, "vast = mmap.mmap(-1, 1 << 42, 0x4002)")
    with pytest.raises(EngineError, match="reserved 4096 GiB of addresses"):
        await guest.fork()
    assert await guest.tell(python, "vast.close()")
    assert await guest.fork()


def test_the_cause_is_in_the_log_of_the_sandbox(crucible):
    box = crucible.create(memory_mib=64)["id"]
    assert crucible.exec(box, "python3", "-c", "b'x' * (1 << 28)").exit_code != 0
    wait_until(lambda: "Out of memory" in crucible.get(f"/sandboxes/{box}/logs").text)
    assert crucible.exec(box, "true").exit_code == 0


async def _dead(guest, pid):
    return not await guest.is_alive(pid)
