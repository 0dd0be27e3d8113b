"""Warms a stack once for a whole run of pytest, and gives each test a fork of it.

pytest loads this in every project that has Keiki installed, so the SDK is imported only when used.
"""

import json
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from keiki.client.sandbox import Sandbox

Warm = Callable[["Sandbox"], object]

_FOLDER = pytest.StashKey[Path]()
_SHARED = "keiki_folder"
_CONNECTION = ("api_key", "api_url", "sandbox_url", "domain")
_RETENTION_SECONDS = 24 * 3600
_LOCK_SECONDS = 24 * 3600

_declared: Counter[str] = Counter()


def forked(*, timeout: int = 600, **create: Any) -> Callable[[Warm], Any]:
    """Turn a function that warms a sandbox into a fixture that gives a fork of that sandbox.

    `timeout` is the seconds that the warming and each test may take. The other arguments are those
    of `Sandbox.create`.
    """

    def declare(warm: Warm) -> Any:
        # The same in every worker, and distinct even if one function warms several stacks.
        place = f"{warm.__code__.co_filename}:{warm.__qualname__}"
        _declared[place] += 1
        stack = f"{place}:{_declared[place]}"

        def fixture(pytestconfig: pytest.Config) -> Iterator["Sandbox"]:
            from e2b.connection_config import ApiParams

            from keiki.client.sandbox import Sandbox

            source_id = _warmed(pytestconfig, stack, warm, {**create, "timeout": timeout})
            options = {name: create[name] for name in create.keys() & ApiParams.__annotations__}
            [copy] = Sandbox.fork(source_id, timeout, **options)
            if isinstance(copy, Exception):
                raise copy
            yield copy
            copy.kill()

        fixture.__name__, fixture.__doc__ = warm.__name__, warm.__doc__
        return pytest.fixture(fixture)

    return declare


def _warmed(config: pytest.Config, name: str, warm: Warm, create: dict[str, Any]) -> str:
    """The paused sandbox's ID. The database is also the lock that xdist's workers wait on."""
    connection = json.dumps({key: create[key] for key in _CONNECTION if key in create})
    with closing(_database(_folder(config))) as database:
        query = "select id, failure from stacks where name = ?"
        if (row := database.execute(query, [name]).fetchone()) is None:
            database.execute("begin immediate")
            row = database.execute(query, [name]).fetchone()
        if row is None:
            insert = "insert into stacks values (?, ?, ?, ?)"
            try:
                row = _warm_up(warm, create), None
                database.execute(insert, [name, *row, connection])
            except (Exception, pytest.fail.Exception) as error:
                database.execute(insert, [name, None, repr(error), connection])
                raise
            finally:
                database.commit()
    if row[1]:
        pytest.fail(f"Warming {warm.__name__!r} failed earlier: {row[1]}", pytrace=False)
    return str(row[0])


def _warm_up(warm: Warm, create: dict[str, Any]) -> str:
    from keiki.client.sandbox import Sandbox

    sandbox = Sandbox.create(**create)
    try:
        warm(sandbox)
        sandbox.pause()  # So that every fork starts from one instant, and needs no capture.
        sandbox.set_paused_retention(_RETENTION_SECONDS)
    except BaseException:
        sandbox.kill()
        raise
    return sandbox.sandbox_id


def _database(folder: Path) -> sqlite3.Connection:
    database = sqlite3.connect(folder / "stacks", timeout=_LOCK_SECONDS, isolation_level=None)
    database.execute(
        "create table if not exists stacks (name primary key, id, failure, connection)"
    )
    return database


def _folder(config: pytest.Config) -> Path:
    if shared := getattr(config, "workerinput", {}).get(_SHARED):
        return Path(shared)
    if _FOLDER not in config.stash:
        folder = config.stash[_FOLDER] = Path(tempfile.mkdtemp(prefix="keiki-pytest-"))
        config.add_cleanup(lambda: _clear(folder))
    return config.stash[_FOLDER]


def _clear(folder: Path) -> None:
    with closing(_database(folder)) as database:
        stacks = database.execute("select id, connection from stacks where id not null").fetchall()
    shutil.rmtree(folder)
    for sandbox_id, connection in stacks:
        from e2b import SandboxNotFoundException

        from keiki.client.sandbox import Sandbox

        with suppress(SandboxNotFoundException):  # With it go the forks of a worker that crashed.
            Sandbox.kill_tree(sandbox_id, **json.loads(connection))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist calls it in the controller, for each worker."""
    node.workerinput[_SHARED] = str(_folder(node.config))
