"""A checkpoint holds only the pages that differ, and still gives every byte of its source."""

import os
import random
import resource
import signal
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from keiki.engine.container import frames, guest_processes, linux
from keiki.errors import EngineError
from tests.harness import wait_until

CHURN = Path(__file__).with_name("memory_churn.py")
HEAVY_SEEDS = [pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 30)]
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MIB = 1 << 20


def host_pids(box):
    found = {}
    for pid in box.machine.berth.cgroup.pids():
        with suppress(FileNotFoundError, ProcessLookupError):  # CRIU, which is just leaving
            found[guest_processes.guest_pid(pid)] = pid
    return found


def checksum(pid, start, size):
    with linux.opened(f"/proc/{pid}/mem", os.O_RDONLY) as memory:
        data = os.pread(memory, size, start)
    assert len(data) == size
    return zlib.crc32(data)


async def serving(bench, folder, code):
    (program := folder / "program.py").write_text(code)
    box = await bench.boot(folder)
    await box.serve_bare(program)
    return box


async def contents(box):
    """Read from the host, so that nothing of the guest is trusted to be right."""
    on_host = host_pids(box)
    return {
        (pid, hex(start), size): checksum(on_host[int(pid)], start, size)
        for pid, areas in (await box.ask("change - 0")).items()
        for start, size in areas
    }


@pytest.mark.parametrize("seed", [0, *HEAVY_SEEDS])
async def test_random_changes_through_fork_store_and_reload(bench, tmp_path, seed):
    draw = random.Random(seed)
    family, kept, expected = [await bench.boot(tmp_path)], {}, {}
    await family[0].serve_bare(CHURN)
    for step in range(8):
        box = draw.choice(family)
        await box.ask(f"change {seed}.{step} {draw.choice([1, 6, 30]) if step else 8}")
        checkpoint = await box.capture()
        kept[checkpoint.id], expected[checkpoint.id] = checkpoint, await contents(box)
        if draw.random() < 0.5:
            await checkpoint.store()
            checkpoint.evict()
        for name in checkpoint.id, draw.choice(list(kept)):
            family.append(await bench.start(kept[name]))
            assert await contents(family[-1]) == expected[name], step
        while len(family) > 3:
            await family.pop(draw.randrange(len(family))).kill()
        if draw.random() < 0.4:
            kept.pop(draw.choice(list(kept))).release()
    for checkpoint in kept.values():
        await checkpoint.store()
    reloaded = await bench.restart(kept)
    for name in draw.sample(list(kept), len(kept)):
        assert await contents(await bench.start(reloaded[name])) == expected[name]
        reloaded[name].release()


async def test_pages_that_children_share_with_their_parent(bench, tmp_path):
    box = await bench.boot(tmp_path)
    await box.serve_bare(CHURN)
    await box.ask("add_area 0 5")
    for generation in range(3):
        await box.ask(f"add_child {generation} 2")
        await box.ask(f"change {generation} 3")
        checkpoint = await box.capture()
        assert any(region.borrowing for region in checkpoint.regions)
        expected = await contents(box)
        assert await contents(await bench.start(checkpoint)) == expected
        await checkpoint.store()
        checkpoint.evict()
        box = await bench.start(checkpoint)
        checkpoint.release()
        assert await contents(box) == expected


async def test_a_large_heap_that_changes_while_it_is_copied(bench, tmp_path):
    source, last = await bench.boot(tmp_path), None
    await source.serve_bare(Path(__file__).with_name("restless_heap.py"))
    for action in "look", "look", "move", "replace", "look":
        assert await source.ask(action) == []
        checkpoint = await source.capture()
        if last:
            last.release()
        copy, last = await bench.start(checkpoint), checkpoint
        assert await copy.ask("look") == [], action
        await copy.kill()
    last.release()
    assert source.machine.berth.write_tracker.active


async def test_a_write_just_after_a_failed_dump_reaches_the_copy(bench, tmp_path, monkeypatch):
    source = await bench.boot(tmp_path)
    await source.serve_bare(Path(__file__).with_name("corked_heap.py"))
    address, _ = await source.ask("look")
    first = await source.capture()
    tracker = source.machine.berth.write_tracker
    register = tracker.register
    assert tracker.active

    def protect_late(pid, start, size):
        """The page has been found unwritten. CRIU now fails, and so lets the guest write it."""
        if start <= address < start + size and tracker.tracks(pid):
            monkeypatch.undo()
            os.kill(pid, signal.SIGUSR1)
            with linux.opened(f"/proc/{pid}/mem", os.O_RDONLY) as memory:
                wait_until(lambda: os.pread(memory, 1, address) == b"\2", "the guest's write")
        return register(pid, start, size)

    assert await source.ask("cork") == [address, 1]
    monkeypatch.setattr(tracker, "register", protect_late)
    (copy,) = await source.fork()
    first.release()
    assert await copy.ask("look") == await source.ask("look") == [address, 2]


async def test_a_small_change_takes_little_memory_and_disk(bench, tmp_path):
    def blocks(checkpoint):
        with linux.opened(checkpoint.folder / "pages", os.O_RDONLY) as file:
            size = os.fstat(file).st_size
            return set(frames.on_disk(file, 0, size).tolist())

    source = await serving(
        bench,
        tmp_path,
        f"import os\nheap = bytearray(os.urandom({32 * MIB}))\n"
        f"while 1: heap[int(input()) :: {MIB}] = bytes(32); print(0)",
    )
    await source.ask("1")
    parent = await source.capture()
    copy = await bench.start(parent)
    await copy.ask("2")
    child = await copy.capture()
    assert parent.resident_bytes > 32 * MIB
    assert child.resident_bytes < 4 * MIB
    await child.store()
    assert len(blocks(child) - blocks(parent)) * linux.PAGE < 4 * MIB
    parent.release(), child.release()


def frames_of(pid, start, size):
    with linux.opened(f"/proc/{pid}/pagemap", os.O_RDONLY) as pagemap:
        return frames.in_memory(pagemap, start, size)[0]


def huge_bytes(pid):
    fields = linux.read_text(f"/proc/{pid}/smaps_rollup").split()
    return int(fields[fields.index("AnonHugePages:") + 1]) << 10


async def test_grandchildren_and_orphans_get_their_own_heaps(bench, tmp_path):
    source = await bench.boot(tmp_path)
    await source.serve_bare(Path(__file__).with_name("family.py"))
    inherited, heaps = await source.ask("look")
    checkpoint = await source.capture()
    boxes = source, await bench.start(checkpoint), await bench.start(checkpoint)
    has_huge_pages = huge_bytes(checkpoint.zygote.pid) > 0
    checkpoint.release()
    original, first, second = map(host_pids, boxes)
    for pid, start in heaps:
        assert checksum(first[pid], start, 8 * MIB) == checksum(original[pid], start, 8 * MIB)
        assert frames.same(*(frames_of(on[pid], start, 8 * MIB) for on in (first, second))).all()
        assert huge_bytes(first[pid]) >= 6 * MIB * has_huge_pages
    members = guest_processes.survey(first[pid] for pid, _ in heaps)
    page = {p.host_pid: frames_of(p.host_pid, inherited, linux.PAGE) for p in members}
    pairs = [(page[p.host_pid], page[p.host_parent]) for p in members if p.host_parent in page]
    assert [frames.same(*pair).all() for pair in pairs] == [True] * 4


async def test_small_regions_share_huge_pages_and_keep_their_holes(bench, tmp_path):
    box = await bench.boot(tmp_path)
    await box.serve_bare(CHURN)
    ((pid, areas),) = (await box.ask("add_small_area 0 60")).items()
    checkpoint, expected = await box.capture(), await contents(box)
    for _ in "live", "reloaded":
        copy = await bench.start(checkpoint)
        found = [frames_of(host_pids(copy)[int(pid)], *area) for area in areas]
        assert [list(pages).count(frames.ABSENT) for pages in found] == [1] * len(areas)
        in_order = [pages for pages in found if int(pages[40]) - int(pages[20]) == 20]
        assert len(in_order) > len(areas) / 2 or "[never]" in HUGE_PAGES.read_text()
        assert await contents(copy) == expected
        await checkpoint.store()
        checkpoint.evict()
    checkpoint.release()
    await copy.ask("change 0 40")
    (second,) = await copy.fork()
    assert await contents(second) == await contents(copy)


async def test_a_lock_on_a_file_that_is_mapped_privately(bench, tmp_path):
    source = await serving(
        bench,
        tmp_path,
        "import mmap, os\nimport fcntl\n"
        "file = os.open('/locked', os.O_RDWR | os.O_CREAT)\nos.write(file, b'data')\n"
        "mapping = mmap.mmap(file, 0, mmap.MAP_PRIVATE, trackfd=False)\n"
        "fcntl.lockf(file, fcntl.LOCK_EX)\n"
        "while input(): print(open(f'/proc/self/fdinfo/{file}').read().count('WRITE'))",
    )
    assert await source.ask("look") == 1
    checkpoint = await source.capture()
    await checkpoint.store()
    checkpoint.evict()
    copy = await bench.start(checkpoint)
    checkpoint.release()
    (second,) = await copy.fork()
    assert await copy.ask("look") == await second.ask("look") == 1


async def test_more_mapped_files_than_can_be_open(bench, tmp_path):
    count = resource.getrlimit(resource.RLIMIT_NOFILE)[1] + 100
    if count > 50_000:
        pytest.skip("a process runs out of mappings first")
    source = await serving(
        bench,
        tmp_path,
        "import mmap\nfiles = [open(f'/{n}', 'w+b', 0) for n in range(2)]\n"
        "for n, file in enumerate(files): file.write(bytes([n]))\n"
        "maps = [mmap.mmap(files[n % 2].fileno(), 0, mmap.MAP_PRIVATE, trackfd=False)"
        f" for n in range({count})]\n"
        "while input(): print(sum(each[0] for each in maps))",
    )
    assert await source.ask("look") == count // 2
    (copy,) = await source.fork()
    assert await copy.ask("look") == count // 2


async def test_a_daemon_under_a_subreaper_is_refused_until_it_ends(bench, tmp_path):
    source = await serving(
        bench,
        tmp_path,
        "import ctypes, os\nctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\nend, keep = os.pipe()\n"
        "if not os.fork():\n"
        "    os.setsid(), os.close(keep), os.fork() or os.read(end, 1), os._exit(0)\n"
        "os.wait(), input(), print(1), input(), os.close(keep), os.wait(), print(2)\n"
        "while input(): print(3)",
    )
    assert await source.ask("look") == 1
    with pytest.raises(EngineError, match=r"captured: process \d+ .* adopted by"):
        await source.capture()
    assert await source.ask("end") == 2
    (copy,) = await source.fork()
    assert await copy.ask("look") == 3
