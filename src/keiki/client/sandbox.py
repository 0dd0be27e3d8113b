"""E2B's sandbox class, with Keiki's calls for branching."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar, Unpack

import e2b
from e2b.api.client_sync import get_api_client
from e2b.connection_config import ApiParams

from keiki.client.by_id import by_id
from keiki.client.calls import Call, Calls, MapCall, MapOptions, Reference, failure
from keiki.client.values import Change, KilledTree, Node, Task, TaskResult, Variant

T = TypeVar("T")


class Sandbox(e2b.Sandbox):
    """Each call can also be made on the class, with an ID first: `Sandbox.promote(fork_id)`."""

    @by_id
    def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        envs: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        copies: Sequence[Variant] | None = None,
        allow_internet_access: bool | None = None,
        **opts: Unpack[ApiParams],
    ) -> "list[Sandbox | Exception]":
        """Up to 100 copies, each of which may fail alone. They live for `timeout` seconds, or 15.

        `envs` and `metadata` are for all of them, and `copies` has a Variant for each.
        """
        common = Variant(envs=envs or {}, metadata=metadata or {})
        return _send(Calls(self, opts).fork(timeout, count, common, copies, allow_internet_access))

    @by_id
    def rollback(self, snapshot: str | e2b.SnapshotInfo, **opts: Unpack[ApiParams]) -> None:
        """Return its memory and files to a snapshot's. This handle goes on working."""
        _send(Calls(self, opts).rollback(snapshot))

    @by_id
    def promote(self, **opts: Unpack[ApiParams]) -> "Sandbox":
        """Take the parent's place, and return it. This handle ends; the parent's go on working."""
        return _send(Calls(self, opts).promote())

    @by_id
    def diff(
        self,
        path: str = "/",
        *,
        against: Reference | None = None,
        exclude: str | Sequence[str] = (),
        **opts: Unpack[ApiParams],
    ) -> list[Change]:
        """What changed under `path` since the fork, or against a snapshot or another sandbox."""
        return _send(Calls(self, opts).diff(path, against, exclude))

    @by_id
    def patch(
        self,
        path: str = "/",
        *,
        against: Reference | None = None,
        exclude: str | Sequence[str] = (),
        **opts: Unpack[ApiParams],
    ) -> bytes:
        """`diff` as a patch, which `git apply` takes in a checkout of `path`."""
        return _send(Calls(self, opts).patch(path, against, exclude))

    @by_id
    def lineage(self, *, disk: bool = True, **opts: Unpack[ApiParams]) -> list[Node]:
        """It and its descendants, parents first. `Sandbox.lineage()` gives the whole team's."""
        return _send(Calls(self, opts).lineage(disk))

    @by_id
    def kill_tree(
        self, *, keep_root: bool = False, snapshots: bool = False, **opts: Unpack[ApiParams]
    ) -> KilledTree:
        """Kill it and its descendants. With `snapshots`, delete theirs too."""
        return _send(Calls(self, opts).kill_tree(keep_root, snapshots))

    @by_id
    def map(
        self, tasks: Sequence[Task | str], **options: Unpack[MapOptions]
    ) -> "list[TaskResult[Sandbox]]":
        """Run each task in a fork of its own. The results are in the order of the tasks."""
        return sorted(self.imap(tasks, **options), key=lambda result: result.index)

    @by_id
    def imap(
        self, tasks: Sequence[Task | str], **options: Unpack[MapOptions]
    ) -> "Iterator[TaskResult[Sandbox]]":
        """`map`, yielding results as they finish. Closing it kills the copies that still work."""
        call = MapCall(self, tasks, options)
        with get_api_client(call.config).get_httpx_client().stream(**call.request) as reply:
            if not reply.is_success:
                reply.read()
                raise failure(reply)
            for chunk in reply.iter_bytes():
                yield from call.feed(chunk)
        call.finish()


def _send(call: Call[T]) -> T:
    return call.result(get_api_client(call.config).get_httpx_client().request(**call.request))
