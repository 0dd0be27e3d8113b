import uuid

import pytest


@pytest.fixture
def name():
    return f"key-{uuid.uuid4().hex[:12]}"
