"""Captured files, against a plain folder on which the same things are done."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from keiki.engine.container import large_trees

CHURN = Path(__file__).with_name("file_churn.py")
HEAVY_SEEDS = [pytest.param(n, n % 2 == 1, marks=pytest.mark.heavy) for n in range(2, 40)]


def model(folder, lines):
    folder.mkdir(parents=True)
    text = "".join(f"{line}\n" for line in [*lines, "describe"])
    said = subprocess.check_output([sys.executable, "-S", CHURN, folder], input=text, text=True)
    return json.loads(said.splitlines()[-1])


@pytest.mark.parametrize(("seed", "helpers"), [(0, False), (1, False), (2, True), *HEAVY_SEEDS])
async def test_random_changes_across_captures(bench, tmp_path, monkeypatch, seed, helpers):
    if helpers:
        monkeypatch.setattr(large_trees, "ENTRIES_PER_HELPER", 1)
    draw = random.Random(seed)
    template = [f"change {seed} 150", "close"]
    model(tmp_path / "root/work", template)
    box = await bench.boot(tmp_path / "root")
    box.told = template
    await box.serve_bare(CHURN, "/work")
    family = [box]
    for step in range(12):
        box = draw.choice(family[-2:])
        box.told.append(f"change {seed}.{step} {draw.choice([1, 5, 40])}")
        await box.ask(box.told[-1])
        memory = draw.random() < 0.8
        # To carry a deleted file that is still open, CRIU briefly gives it a name in its folder.
        asking = "times files" if memory else "times all"
        times = await box.ask(asking)
        checkpoint = await box.capture(memory=memory)
        copy = await bench.start(checkpoint, box)
        checkpoint.release()
        if not memory:
            copy.told.append("close")
            await copy.serve_bare(CHURN, "/work")
        expected = model(tmp_path / str(step), copy.told)
        assert await copy.ask("describe") == expected, step
        assert await copy.ask(asking) == times, step
        assert (await box.ask("describe")).items() >= expected.items(), step
        family.append(copy)
        if draw.random() < 0.7:
            await family.pop(draw.choice([-1, -1, -2])).kill()


async def test_a_capture_holds_only_what_changed_since_the_last(bench, tmp_path):
    def files_in(layer):
        top = bench.folder / "pool/l" / layer / "f"
        return {str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir()}

    box = await bench.boot(tmp_path)
    for name in "kept", "changed", "deleted":
        await box.agent.write_file(f"/work/{name}", b"first", user="0")
    # Files count as changed for as long as their times are recent.
    while "work/kept" in files_in((first := await box.capture()).manifest.layers[0]):
        first.release()
        await box.agent.write_file("/work/changed", b"again", user="0")
    await box.agent.write_file("/work/changed", b"second", user="0")
    await box.agent.remove("/work/deleted", user="0")
    second = await box.capture()
    assert second.manifest.layers[1:] == first.manifest.layers
    assert {name for name in files_in(second.manifest.layers[0]) if "work" in name} == {
        "work/changed",
        "work/deleted",
    }
    copy = await bench.start(second)
    assert sorted(os.listdir(f"/proc/{copy.machine.pid}/root/work")) == ["changed", "kept"]
    first.release(), second.release()


async def test_an_open_file_keeps_its_inode_number_after_its_source_is_gone(bench, tmp_path):
    def numbers(box):
        return {p.name: p.stat().st_ino for p in Path(f"/proc/{box.machine.pid}/root").glob("*.db")}

    (tmp_path / "root").mkdir()
    (tmp_path / "root/old.db").touch()
    program = tmp_path / "hold.py"
    program.write_text("held = open('old.db', 'w'), open('new.db', 'w')\nwhile 1: print(input())")
    box = await bench.boot(tmp_path / "root")
    await box.serve_bare(program)
    await box.ask("0")
    first = numbers(box)
    assert len(first) == 2
    for _ in range(2):
        checkpoint = await box.capture()
        await checkpoint.store()
        checkpoint = (await bench.restart([checkpoint.id]))[checkpoint.id]
        box = await bench.start(checkpoint)
        checkpoint.release()
        assert numbers(box) == first
