import uuid

import pytest
from e2b import Sandbox, Volume


@pytest.fixture
def name():
    return f"v-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def volume(server, name):
    return Volume.create(name)


@pytest.fixture
def mounted(volume):
    """A sandbox that has `volume` at /data."""
    return Sandbox.create(timeout=300, volume_mounts={"/data": volume})
