"""Sandboxes that never hold still."""

import asyncio
import random

import pytest

UP = ["/up", "/up"]
heavy = [pytest.mark.heavy, pytest.mark.timeout(1800)]


async def answers(box):
    assert await asyncio.wait_for(box.ask(""), 60) == UP


@pytest.mark.parametrize("dumps", [4, pytest.param(100, marks=heavy)])
async def test_servers_under_loopback_load_answer_in_every_copy(box, dumps):
    await box.serve("busy.py")
    await answers(box)
    for _ in range(dumps):
        copies = await box.fork(3)
        await asyncio.gather(*map(answers, copies))
        await asyncio.gather(*(copy.kill() for copy in copies))
    await answers(box)


@pytest.mark.parametrize("forks", [12, pytest.param(1000, marks=heavy)])
async def test_a_soak_of_forks_of_busy_sandboxes(box, forks):
    draw = random.Random(0)
    await box.serve("busy.py", "restless")
    await answers(box)
    family = [box]
    for _ in range(forks // 4):
        source = draw.choice(family)
        copies = await source.fork(4)
        await asyncio.gather(*map(answers, [source, *copies]))
        family += copies
        draw.shuffle(family)
        await asyncio.gather(*(member.kill() for member in family[2:]))
        del family[2:]
