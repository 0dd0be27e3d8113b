"""Real programs go on working in the source and in every copy, for three generations."""

import pytest

from tests.fidelity import sharing
from tests.fidelity.driver import three_generations

heavy = pytest.mark.heavy


async def require_sharing(source, program, record):
    copy, sibling = await source.fork(2)
    total, own = sharing.measure(copy, sibling, program)
    fraction = 1 - own.total() / total.total()
    parts = ", ".join(f"{kind} {own[kind] / 256:.1f} of {total[kind] / 256:.1f}" for kind in total)
    record(f"{program}: {fraction:.1%} shared. Its own, in MiB: {parts}")
    # This has shared-memory segments whole, of which the copy may not have touched a page yet.
    copied = copy.machine.berth.origin.manifest.memory.plain_bytes
    record(f"Each restore of its sandbox copies {copied / 2**20:.1f} MiB")
    assert fraction >= 0.9


@pytest.fixture
def record(capsys):
    def show(line):
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return show


async def test_sqlite_in_wal_mode_in_mid_transaction(box):
    await box.serve("sqlite_wal.py")
    await three_generations(box, width=1)


async def test_a_multiprocessing_pool(box):
    await box.serve("worker_pool.py")
    await three_generations(box, width=1)


async def test_node_with_a_file_watcher(box, record):
    await box.put("watcher.js")
    await box.spawn("exec node watcher.js 300000")
    *_, youngest = await three_generations(box, width=1)
    await require_sharing(youngest, "node", record)


@heavy
async def test_postgresql_in_mid_transaction(heavy_box, record):
    await heavy_box.serve("postgres.py")
    family = await three_generations(heavy_box)
    for member in family:
        assert await member.ask("commit") == member.told
    await require_sharing(family[-1], "postgres", record)


@heavy
async def test_redis(heavy_box):
    await heavy_box.serve("redis_list.py")
    await three_generations(heavy_box)


@heavy
async def test_ipykernel(heavy_box):
    await heavy_box.serve("notebook.py")
    await three_generations(heavy_box)


@heavy
async def test_chromium_with_a_devtools_connection(heavy_box, record):
    await heavy_box.serve("browser.py")
    *_, youngest = await three_generations(heavy_box, width=1)
    await require_sharing(youngest, "chromium", record)


@heavy
async def test_a_jvm(heavy_box, record):
    await heavy_box.put("Words.java")
    await heavy_box.spawn("exec java -Xmx512m -XX:+UseG1GC Words.java")
    *_, youngest = await three_generations(heavy_box, width=1)
    await require_sharing(youngest, "java", record)


@heavy
async def test_a_go_program(heavy_box):
    await heavy_box.put("words.go")
    await heavy_box.spawn("go build words.go; exec ./words")
    await three_generations(heavy_box)


@heavy
async def test_an_editor_in_tmux(heavy_box):
    async def type_a_line(box):
        box.told.append(f"{box.name}x{len(box.told)}")
        await box.sh(f"tmux send-keys o{box.told[-1]} Escape")
        await box.until(f"tmux capture-pane -p | grep -q {box.told[-1]}")

    await heavy_box.sh("tmux new-session -d 'vim.tiny -N notes' >/dev/null 2>&1")
    await heavy_box.until("tmux capture-pane -p | grep -q notes")
    for member in await three_generations(heavy_box, type_a_line):
        await member.sh("test ! -e notes; tmux send-keys :wq Enter")
        await member.until("! tmux has-session")
        assert (await member.sh("cat notes")).split() == member.told
