"""E2B's async sandbox class, with Keiki's calls for branching."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar, Unpack

import e2b
from e2b.api.client_async import get_api_client
from e2b.connection_config import ApiParams

from keiki.client.by_id import by_id
from keiki.client.calls import Call, Calls, MapCall, MapOptions, Reference, failure
from keiki.client.values import Change, KilledTree, Node, Task, TaskResult, Variant

T = TypeVar("T")


class AsyncSandbox(e2b.AsyncSandbox):
    """As `keiki.Sandbox`, which describes each call."""

    @by_id
    async def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        envs: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        copies: Sequence[Variant] | None = None,
        allow_internet_access: bool | None = None,
        **opts: Unpack[ApiParams],
    ) -> "list[AsyncSandbox | Exception]":
        common = Variant(envs=envs or {}, metadata=metadata or {})
        return await _send(
            Calls(self, opts).fork(timeout, count, common, copies, allow_internet_access)
        )

    @by_id
    async def rollback(self, snapshot: str | e2b.SnapshotInfo, **opts: Unpack[ApiParams]) -> None:
        await _send(Calls(self, opts).rollback(snapshot))

    @by_id
    async def promote(self, **opts: Unpack[ApiParams]) -> "AsyncSandbox":
        return await _send(Calls(self, opts).promote())

    @by_id
    async def diff(
        self,
        path: str = "/",
        *,
        against: Reference | None = None,
        exclude: str | Sequence[str] = (),
        **opts: Unpack[ApiParams],
    ) -> list[Change]:
        return await _send(Calls(self, opts).diff(path, against, exclude))

    @by_id
    async def patch(
        self,
        path: str = "/",
        *,
        against: Reference | None = None,
        exclude: str | Sequence[str] = (),
        **opts: Unpack[ApiParams],
    ) -> bytes:
        return await _send(Calls(self, opts).patch(path, against, exclude))

    @by_id
    async def lineage(self, *, disk: bool = True, **opts: Unpack[ApiParams]) -> list[Node]:
        return await _send(Calls(self, opts).lineage(disk))

    @by_id
    async def kill_tree(
        self, *, keep_root: bool = False, snapshots: bool = False, **opts: Unpack[ApiParams]
    ) -> KilledTree:
        return await _send(Calls(self, opts).kill_tree(keep_root, snapshots))

    @by_id
    async def map(
        self, tasks: Sequence[Task | str], **options: Unpack[MapOptions]
    ) -> "list[TaskResult[AsyncSandbox]]":
        results = [result async for result in self.imap(tasks, **options)]
        return sorted(results, key=lambda result: result.index)

    @by_id
    async def imap(
        self, tasks: Sequence[Task | str], **options: Unpack[MapOptions]
    ) -> "AsyncIterator[TaskResult[AsyncSandbox]]":
        call = MapCall(self, tasks, options)
        http = get_api_client(call.config).get_async_httpx_client()
        async with http.stream(**call.request) as reply:
            if not reply.is_success:
                await reply.aread()
                raise failure(reply)
            async for chunk in reply.aiter_bytes():
                for result in call.feed(chunk):
                    yield result
        call.finish()


async def _send(call: Call[T]) -> T:
    http = get_api_client(call.config).get_async_httpx_client()
    return call.result(await http.request(**call.request))
