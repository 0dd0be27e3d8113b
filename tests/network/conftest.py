import pytest


@pytest.fixture
def create(online):
    from e2b import Sandbox

    yield lambda **options: Sandbox.create(timeout=300, **options, **online.sdk)
    for sandbox_id in online.sandbox_ids():
        online.api.delete(f"/sandboxes/{sandbox_id}")
