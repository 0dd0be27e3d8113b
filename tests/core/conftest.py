"""A real core on a real engine in this process. Each test gets a team of its own."""

import pytest

from tests.core.driver import Host


@pytest.fixture(scope="package")
async def open_host(isolation, images):
    host = Host(isolation.new_folder("core"), images)
    await host.start()
    yield host
    await host.stop()


@pytest.fixture
async def host(open_host):
    yield open_host
    await open_host.clean()


@pytest.fixture
def user(host):
    return host.new_user()
