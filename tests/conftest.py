"""Fixtures for every test. docs/development.md describes them."""

import os
import resource
import shutil

import pytest
from hypothesis import settings

from keiki.images import Cache, interpreter, prepare
from tests.client import postgres_files
from tests.fidelity import heavy_root
from tests.harness import Server
from tests.harness.isolation import Isolation

ISOLATION = pytest.StashKey()
IMAGES = pytest.StashKey()
LOGS = pytest.StashKey()
LOG_TAIL = 20_000

settings.register_profile("keiki", derandomize=True, deadline=None, database=None)
settings.load_profile("keiki")


def pytest_configure(config):
    if os.geteuid() != 0:
        raise pytest.UsageError("The tests start real sandboxes, which needs root: scripts/test")
    config.stash[IMAGES] = prepare(progress=print)  # May download, so it precedes the isolation.
    interpreter.ensure_packages(Cache(progress=print))
    postgres_files.ensure()
    if config.option.markexpr != "not heavy":
        heavy_root.ensure()
    config.stash[ISOLATION] = Isolation()
    config.stash[LOGS] = {}
    config.option.basetemp = config.option.basetemp or config.stash[ISOLATION].scratch / "tmp"
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def pytest_runtest_setup(item):
    logs = item.config.stash[LOGS]
    logs.update({server: len(server.log) for server in logs})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for server, start in item.config.stash[LOGS].items():
            if text := server.log[start:][-LOG_TAIL:]:
                report.sections.append((f"log of server {server.pid}", text))
    return report


@pytest.fixture(scope="session")
def isolation(pytestconfig):
    return pytestconfig.stash[ISOLATION]


@pytest.fixture(scope="session")
def images(pytestconfig):
    return pytestconfig.stash[IMAGES]


@pytest.fixture
def data_dir(isolation):
    """An empty folder that is removed even if pytest is killed."""
    return isolation.new_folder("data")


def _server_factory(config):
    servers = []

    def start(*flags, **options):
        server = Server(config.stash[ISOLATION], *flags, **options)
        servers.append(server)
        config.stash[LOGS][server] = 0
        return server.start()

    yield start
    for server in servers:
        assert not server.running or server.stop() == 0, server.log[-LOG_TAIL:]
        del config.stash[LOGS][server]
        if server.process.returncode == 0 and "--on-stop" not in server.flags:
            shutil.rmtree(server.data_dir)  # Otherwise the janitor needs it.


@pytest.fixture
def start_server(pytestconfig):
    """`start_server(*flags)` gives a server of the test's own, on a new data folder."""
    yield from _server_factory(pytestconfig)


@pytest.fixture(scope="session")
def start_session_server(pytestconfig):
    """`start_server` for fixtures that outlive one test."""
    yield from _server_factory(pytestconfig)


@pytest.fixture(scope="session")
def server(start_session_server):
    """The shared server, which the SDK finds through the environment."""
    server = start_session_server()
    os.environ.update(server.environment)
    return server


@pytest.fixture(autouse=True)
def _kill_new_sandboxes(request):
    if "server" not in request.fixturenames:
        yield
        return
    server = request.getfixturevalue("server")
    before = server.sandbox_ids()
    yield
    for sandbox_id in server.sandbox_ids() - before:
        assert server.api.delete(f"/sandboxes/{sandbox_id}").status_code in (204, 404)


@pytest.fixture
def sandbox(server):
    from e2b import Sandbox

    return Sandbox.create(timeout=300)


@pytest.fixture
def crucible(server):
    return server.crucible


@pytest.fixture(scope="session")
async def engine(isolation, images):
    """An open engine in this process. Tests kill the machines that they start."""
    from keiki.engine.container.engine import ContainerEngine

    folder = isolation.new_folder("engine")
    engine = ContainerEngine(folder, images.criu, images.runtime)
    await engine.open(keep=())
    yield engine
    await engine.close()
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
async def base_checkpoint(engine, images):
    """The base root in `engine`. Starting it boots a machine."""
    return await engine.import_root(images.base_root)


@pytest.fixture(scope="session")
def internet(isolation):
    from tests.network.internet import Internet

    return Internet(isolation.new_folder("internet"))


@pytest.fixture(scope="session")
def online(internet, start_session_server):
    """A server set up as behind a company's mirror: it opens that host and trusts its CA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(internet.bundle))
        return start_session_server("--allow-private", "mirror.corp.test", "--trust-host-cas")
