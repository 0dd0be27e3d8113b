import pytest

from keiki.core.guest import capture_guest
from tests.isolation.support import Guests


@pytest.fixture(scope="session")
async def booted(engine, base_checkpoint):
    guests = Guests(engine, base_checkpoint)
    first = await guests()
    checkpoint = await capture_guest(first.machine, first.agent, memory=True)
    await guests.kill()
    return checkpoint


@pytest.fixture
async def new_guest(engine, booted):
    """`await new_guest(disk_mib=8)` gives a restored guest, which is killed with its copies."""
    guests = Guests(engine, booted)
    yield guests
    await guests.kill()


@pytest.fixture(scope="module", params=["booted", "restored"])
async def either_guest(request, engine, base_checkpoint, booted):
    """Boots and restores set up a guest by different code, so each must keep every promise."""
    guests = Guests(engine, base_checkpoint if request.param == "booted" else booted)
    yield await guests()
    await guests.kill()
