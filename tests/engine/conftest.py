"""An engine that a test may restart, with a tiny root. Guests run the agent's own Python."""

import shutil

import pytest

from keiki.engine.container.engine import ContainerEngine
from tests.fidelity.driver import Boxes


class Bench(Boxes):
    def __init__(self, folder, images):
        super().__init__(None, images.runtime)
        self.folder = folder
        self._images = images

    async def open(self, keep=()):
        self.engine = ContainerEngine(self.folder, self._images.criu, self._images.runtime)
        return await self.engine.open(keep)

    async def restart(self, keep):
        await self.close()
        await self.engine.close()
        return await self.open(keep)

    async def boot(self, root):
        checkpoint = await self.engine.import_root(root)
        try:
            return await self.start(checkpoint)
        finally:
            checkpoint.release()


@pytest.fixture(scope="package")
async def open_bench(isolation, images):
    bench = Bench(isolation.new_folder("bench"), images)
    await bench.open()
    yield bench
    await bench.engine.close()
    shutil.rmtree(bench.folder)


@pytest.fixture
async def bench(open_bench):
    yield open_bench
    await open_bench.close()
