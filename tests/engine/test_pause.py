"""A pause writes a guest's pages straight to the disk, and gives every byte back."""

import random
from pathlib import Path

import pytest

from keiki.core.agent import AgentError
from keiki.core.guest import stop_guest
from tests.engine.test_memory import CHURN, HEAVY_SEEDS, contents


async def pause(box):
    checkpoint = await stop_guest(box.machine, box.agent, AgentError("paused"), memory=True)
    assert not checkpoint.is_loaded
    return checkpoint


@pytest.mark.parametrize("seed", [0, *HEAVY_SEEDS])
async def test_random_changes_between_forks_and_pauses(bench, tmp_path, seed):
    draw, box = random.Random(seed), await bench.boot(tmp_path)
    await box.serve_bare(CHURN)
    for step in range(6):
        await box.ask(f"change {seed}.{step} {draw.choice([1, 6, 30]) if step else 8}")
        if earlier := draw.random() < 0.6 and await box.capture():
            if draw.random() < 0.5:  # Then the pause has only its file to compare with.
                await earlier.store()
                earlier.evict()
            await box.ask(f"change {seed}.{step}.more 3")
        expected = await contents(box)
        paused = await pause(box)
        if earlier:
            earlier.release()
        if draw.random() < 0.2:
            paused = (await bench.restart([paused.id]))[paused.id]
        box = await bench.start(paused)
        paused.release()
        assert await contents(box) == expected, step


async def test_a_heap_whose_writes_were_tracked(bench, tmp_path):
    box = await bench.boot(tmp_path)
    await box.serve_bare(Path(__file__).with_name("restless_heap.py"))
    for action in "look", "move":
        assert await box.ask("look") == []
        (await box.capture()).release()
        assert await box.ask(action) == []
        paused = await pause(box)
        box = await bench.start(paused)
        paused.release()
    assert await box.ask("look") == []
