"""Times a live fork until every copy has answered, in Keiki and in plain CRIU."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from keiki.cli.bench import plain
from keiki.cli.bench.figures import Samples
from keiki.cli.bench.rig import Rig
from keiki.errors import EngineError


@dataclass(frozen=True)
class Question:
    """An HTTP request to a guest, and what each copy must answer."""

    port: int
    path: str
    answer: bytes

    async def check(self, asking: Awaitable[bytes]) -> None:
        if (given := await asking) != self.answer:
            raise EngineError(f"A copy answered {given[:200]!r}, not {self.answer!r}")

    async def ask_all(self, rig: Rig, sandboxes: list[str]) -> None:
        await asyncio.gather(*(self.check(rig.ask(s, self.port, self.path)) for s in sandboxes))

    async def ask_restored(self, source: plain.Source, count: int) -> None:
        async def one() -> None:
            await self.check(plain.ask(await source.restore(), self.port, self.path))

        # All end before a failure is raised, or a machine would start after its engine had closed.
        for outcome in await asyncio.gather(*(one() for _ in range(count)), return_exceptions=True):
            if outcome:
                raise outcome


async def in_keiki(
    rig: Rig, source: str, count: int, question: Question, into: Samples
) -> list[str]:
    """Adds one sample, and returns the copies."""
    copies: list[str] = []

    async def fork() -> None:
        copies.extend(await rig.fork(source, count))
        await question.ask_all(rig, copies)

    await into.time(fork)
    return copies


async def in_plain(source: plain.Source, count: int, question: Question, into: Samples) -> None:
    async def fork() -> None:
        await source.dump()
        await question.ask_restored(source, count)

    await into.time(fork)
    await source.drop_copies()
