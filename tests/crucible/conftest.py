import pytest


@pytest.fixture(scope="module")
def box(server):
    """The ID of a sandbox that a module's tests share."""
    sandbox_id = server.crucible.create()["id"]
    yield sandbox_id
    server.crucible.delete(f"/sandboxes/{sandbox_id}")


@pytest.fixture(scope="module")
def snapshot(server, box):
    """The ID of a snapshot of `box`."""
    snapshot_id = server.crucible.snapshot(box)["id"]
    yield snapshot_id
    server.crucible.delete(f"/snapshots/{snapshot_id}")
