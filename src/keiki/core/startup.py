"""Taking the data folder, reloading what was stored, and building the `base` template."""

import fcntl
import logging
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from keiki.core import metrics
from keiki.core.agent import AgentError, Identity
from keiki.core.guest import kill_guest, start_guest, stop_guest
from keiki.core.held import Held
from keiki.core.history import Log
from keiki.core.journal import SANDBOX_JSON, SNAPSHOT_JSON, Journal
from keiki.core.records import BASE, DEFAULT_TAG, DEFAULT_USER, Network, Snapshot
from keiki.core.settings import BaseRoot
from keiki.core.snapshots import Snapshots, Stored
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Checkpoint, Engine, Resources
from keiki.errors import ConflictError, EngineError, HostError
from keiki.store import Row, StateTables

logger = logging.getLogger(__name__)

BASE_RESOURCES = Resources(cpus=2, memory_mib=2048, disk_mib=10240)


@contextmanager
def exclusive(data_dir: Path) -> Iterator[None]:
    """The kernel drops the lock with the daemon, however that ends."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (data_dir / "daemon.lock").open("a")
    except OSError as error:
        raise HostError(f"Cannot use the data folder {data_dir}: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"Another Keiki server is using {data_dir}",
                hint="Stop it, or give this one its own --data-dir.",
            ) from None
        yield


@asynccontextmanager
async def reloaded(
    engine: Engine,
    tables: StateTables,
    journal: Journal,
    supervisor: Supervisor,
    snapshots: Snapshots,
    layers: Collection[str],
) -> AsyncIterator[dict[str, Held]]:
    """Keep the engine open, with all that the database knows put back. Yields `layers`."""
    sandbox_rows, snapshot_rows = tables.load()
    keep = {row["checkpoint_id"] for row in (*sandbox_rows, *snapshot_rows)} - {None}
    living = [
        (row["state"], SANDBOX_JSON.validate_json(row["record"]))
        for row in sandbox_rows
        if row["state"] != State.ENDED
    ]
    traces = [sandbox.trace for state, sandbox in living if state == State.RUNNING]
    trees = {sandbox.first_tree for _, sandbox in living}
    reloader = _Reloader(engine, await engine.open({*keep, *layers}, traces, trees), journal)
    try:
        for row in snapshot_rows:
            reloader.snapshot(row, snapshots)
        for row in sandbox_rows:
            reloader.sandbox(row, supervisor)
        for tree in trees:  # The sandboxes that are back hold theirs by now.
            engine.trees.drop(tree)
        held = {layer: share for layer in layers if (share := reloader.share(layer))}
        del living, traces, sandbox_rows, snapshot_rows, reloader
        yield held
    finally:
        await engine.close()


class _Reloader:
    """Turns rows back into sandboxes and snapshots. Several rows may share one checkpoint."""

    def __init__(
        self, engine: Engine, checkpoints: dict[str, Checkpoint], journal: Journal
    ) -> None:
        self._engine = engine
        self._checkpoints = checkpoints
        self._journal = journal
        self._held: dict[str, Held] = {}

    def snapshot(self, row: Row, snapshots: Snapshots) -> None:
        if held := self.share(row["checkpoint_id"]):
            snapshot = SNAPSHOT_JSON.validate_json(row["record"])
            snapshots.index(Stored(snapshot, held, row["built_from"]))
        else:
            logger.warning("Snapshot %s is missing from the data folder", row["id"])
            self._journal.forget_snapshot(row["id"])

    def sandbox(self, row: Row, supervisor: Supervisor) -> None:
        if held := self.share(row["checkpoint_id"]):
            sandbox = SANDBOX_JSON.validate_json(row["record"])
            sandbox.state = State.PAUSED
            instance = supervisor.add(sandbox, row["log_end"])
            instance.saved = held
            supervisor.delete_at(instance, sandbox.delete_at)
            return
        log = Log(self._journal, row["id"], row["team_id"], row["log_end"], row["cause"])
        if row["state"] == State.ENDED:
            supervisor.history.keep(log)
            return
        cause = "what its pause kept is missing from the data folder"
        if row["state"] == State.RUNNING:
            sandbox = SANDBOX_JSON.validate_json(row["record"])
            fate = self._engine.claim(sandbox.trace)
            if fate.machine:
                sandbox.state = State.RUNNING
                supervisor.adopt(supervisor.add(sandbox, row["log_end"]), fate.machine)
                return
            if fate.stopped_in:
                sandbox.state = State.PAUSING
                instance = supervisor.add(sandbox, row["log_end"])
                instance.saved = Held(fate.stopped_in)
                expired = instance.expires_before(time.time())
                memory = fate.stopped_in.has_memory
                supervisor.finish_pause(instance, memory=memory, automatic=expired)
                return
            cause = fate.cause
        logger.warning("Sandbox %s is lost: %s", row["id"], cause)
        metrics.ENDED["lost"].inc()
        supervisor.events.lost(SANDBOX_JSON.validate_json(row["record"]), cause)
        supervisor.history.close_log(log, cause)

    def share(self, checkpoint_id: str | None) -> Held | None:
        if checkpoint_id in self._held:
            return self._held[checkpoint_id].share()
        if checkpoint_id in self._checkpoints:
            return self._held.setdefault(checkpoint_id, Held(self._checkpoints[checkpoint_id]))
        return None


async def ensure_base(
    engine: Engine, root: BaseRoot, snapshots: Snapshots, certificates: str
) -> None:
    built_from = f"{root.digest} {engine.boot_version}"
    current = snapshots.template(BASE)
    if current and current.built_from == built_from:
        try:
            await current.held.checkpoint.verify()
            return
        except EngineError as error:
            logger.warning("The base template cannot be used: %s", error)
    logger.info("Building the base template")
    identity = Identity(
        sandbox_id=BASE, hostname=BASE, fork_id=BASE, user=DEFAULT_USER, certificates=certificates
    )
    stopped = AgentError("The template's machine has stopped")
    with Held(await engine.import_root(root.path)) as files:
        guest = await start_guest(engine, files, BASE_RESOURCES, identity)
    try:
        held = Held(await stop_guest(*guest, stopped, memory=True))
    except BaseException:
        await kill_guest(*guest, stopped)
        raise
    snapshot = Snapshot(
        id=BASE,
        team_id=None,
        source_id="",
        root_template=BASE,
        generation=0,
        name=BASE,
        tag=DEFAULT_TAG,
        created_at=time.time(),
        resources=BASE_RESOURCES,
        has_memory=True,
        env={},
        network=Network(),
    )
    await snapshots.add(Stored(snapshot, held, built_from))
