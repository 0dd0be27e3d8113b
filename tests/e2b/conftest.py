import pytest

from tests.e2b.support import address, keyless


@pytest.fixture
def envd(server, sandbox):
    """A client of the `sandbox` fixture's envd, with its token and no API key."""
    with keyless(server, address(sandbox)) as client:
        yield client
