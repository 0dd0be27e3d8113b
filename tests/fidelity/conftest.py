"""`box` is a sandbox of the base root. `heavy_box` has the programs of the heavy workloads too."""

import pytest

from tests.fidelity import heavy_root
from tests.fidelity.driver import Boxes


@pytest.fixture
async def boxes(engine, images):
    boxes = Boxes(engine, images.runtime)
    yield boxes
    await boxes.close()


@pytest.fixture
async def box(boxes, base_checkpoint):
    return await boxes.start(base_checkpoint)


@pytest.fixture(scope="session")
async def heavy_checkpoint(engine):
    return await engine.import_root(heavy_root.ensure())


@pytest.fixture
async def heavy_box(boxes, heavy_checkpoint):
    return await boxes.start(heavy_checkpoint)
