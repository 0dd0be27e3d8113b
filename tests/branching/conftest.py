import pytest

from keiki import Sandbox
from tests.branching.support import start_memory


@pytest.fixture
def sandbox(server):
    sandbox = Sandbox.create(timeout=300)
    yield sandbox
    for node in Sandbox.lineage(disk=False):
        if node.kind == "snapshot" and node.parent_id == sandbox.sandbox_id:
            Sandbox.delete_snapshot(node.id)


@pytest.fixture
def warm(sandbox):
    """Its `recall` is "warm"."""
    start_memory(sandbox, "warm")
    return sandbox
