"""Drives a core as the daemon and a dialect would."""

import asyncio
import itertools
from contextlib import AsyncExitStack
from functools import partial

from prometheus_client import REGISTRY

from keiki.core import BaseRoot, Core, Operation, Policy, SandboxSpec, Settings
from keiki.core.access import Access
from keiki.core.agent import Command

_team_numbers = itertools.count()


def counted(name, **labels):
    return REGISTRY.get_sample_value(name, labels)


def in_state(state):
    return counted("keiki_sandboxes", state=state)


def succeeded(operation):
    return counted("keiki_operation_seconds_count", operation=operation)


class Host:
    def __init__(self, data_dir, images):
        self.data_dir = data_dir
        self.images = images
        self.digest = images.base_digest
        self._users = []
        self._stack = AsyncExitStack()

    def open(self, **settings):
        from keiki.engine.container.engine import ContainerEngine

        engine = ContainerEngine(self.data_dir, self.images.criu, self.images.runtime)
        base = BaseRoot(self.images.base_root, self.digest)
        return Core.open(engine, self.data_dir, Settings(**settings), base)

    async def start(self, **options):
        self.core = await self._stack.enter_async_context(self.open(**options))
        self.access = self._stack.enter_context(Access.open(self.data_dir))

    async def stop(self):
        await self._stack.aclose()

    async def restart(self, **options):
        await self.stop()
        await self.start(**options)

    def new_user(self):
        team = self.access.create_team(f"team-{next(_team_numbers)}").name
        self._users.append(User(self, team))
        return self._users[-1]

    async def clean(self):
        while self._users:
            user = self._users.pop()
            self.access.change_team(user.team, banned=False)
            await asyncio.gather(*map(user.kill, user.ids()))
            for snapshot in user.list_snapshots().items:
                await user.delete_snapshot(snapshot.id)
        if self.core.settings != Settings():
            await self.restart()


class User:
    """Has every method of Core that takes a caller, with the caller filled in."""

    def __init__(self, host, team, policy=None):
        self.host = host
        self.team = team
        self.key, self.secret = host.access.create_key(team, policy=policy)

    def __getattr__(self, name):
        core = self.host.core
        return partial(getattr(core, name), core.authenticate(self.secret))

    def scoped(self, **policy):
        return User(self.host, self.team, Policy(**policy))

    async def new(self, **spec):
        return await self.create(SandboxSpec(**spec))

    def ids(self):
        return {sandbox.id for sandbox in self.list_sandboxes().items}

    async def shell(self, sandbox, script):
        _, agent = await self.agent(sandbox.id, Operation.EXEC)
        done = await agent.run(Command(["sh", "-c", script]))
        assert done.exit.code == 0, done
        return done.stdout.decode().strip()

    async def spawn(self, sandbox, *argv):
        _, agent = await self.agent(sandbox.id, Operation.EXEC)
        return await agent.start(Command(argv))

    async def remember(self, sandbox):
        """Start a process, and return a check that a sandbox has it."""
        async with await self.spawn(sandbox, "sleep", "4321") as process:

            async def has(other):
                script = f"cat /proc/{process.pid}/cmdline 2>/dev/null; true"
                return "4321" in await self.shell(other, script)

        return has

    async def events(self, sandbox_id):
        return [r.text for r in (await self.logs(sandbox_id, source="sandbox")).records]
