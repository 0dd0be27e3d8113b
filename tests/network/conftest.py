import pytest

from tests.network.internet import Internet


@pytest.fixture(scope="session")
def internet(isolation):
    return Internet(isolation.new_folder("internet"))


@pytest.fixture(scope="session")
def online(internet, start_session_server):
    """A server set up as behind a company's mirror: it opens that host and trusts its CA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(internet.bundle))
        return start_session_server("--allow-private", "mirror.corp.test", "--trust-host-cas")


@pytest.fixture
def create(online):
    from e2b import Sandbox

    yield lambda **options: Sandbox.create(timeout=300, **options, **online.sdk)
    for sandbox_id in online.sandbox_ids():
        online.api.delete(f"/sandboxes/{sandbox_id}")
