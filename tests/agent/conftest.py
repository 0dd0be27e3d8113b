"""Real agents in real machines, with no core around them."""

import pytest

from keiki.core.agent import AgentError
from keiki.core.guest import stop_guest
from tests.agent.guests import Guests


@pytest.fixture(scope="package")
async def booted(engine, base_checkpoint):
    guest = await Guests(engine).start(base_checkpoint)
    checkpoint = await stop_guest(guest.machine, guest.agent, AgentError("stopped"), memory=True)
    yield checkpoint
    checkpoint.release()


@pytest.fixture
async def guests(engine):
    guests = Guests(engine)
    yield guests
    await guests.close()


@pytest.fixture
async def guest(guests, booted):
    return await guests.start(booted)
