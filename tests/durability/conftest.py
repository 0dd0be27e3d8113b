import pytest

from tests.durability.support import Client, stored
from tests.harness import wait_until


@pytest.fixture(scope="package")
def _keeper(start_session_server):
    server = start_session_server("--on-stop", "keep", "--spares=0")
    yield server
    if not server.running:
        server.start()
    Client(server).clear()
    server.stop()


@pytest.fixture
def keeper(_keeper):
    """A server that leaves its sandboxes running when it stops. Tests may restart it."""
    yield _keeper
    if not _keeper.running:
        _keeper.start()
    Client(_keeper).clear()
    # Killed machines are cleared in the background, and the next test may count what is stored.
    wait_until(lambda: stored(_keeper)[0] == 0, "the machines' folders to go")


@pytest.fixture
def client(keeper):
    return Client(keeper)
