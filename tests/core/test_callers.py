"""What teams and scoped keys can reach."""

import inspect

import pytest

from keiki.core import Core, Network, Operation, SandboxSpec
from keiki.core.agent import ServiceSpec
from keiki.errors import ForbiddenError, NotFoundError, UnauthenticatedError


def calls(sandbox, snapshot):
    """Arguments for every method of Core that takes a caller."""
    return {
        "create": {"spec": SandboxSpec(template=snapshot.reference)},
        "fork": {"sandbox_id": sandbox.id, "count": 1, "timeout": 1},
        "fork_snapshot": {"reference": snapshot.id, "count": 1},
        "get": {"sandbox_id": sandbox.id},
        "agent": {"sandbox_id": sandbox.id, "operation": Operation.EXEC},
        "kill": {"sandbox_id": sandbox.id},
        "set_timeout": {"sandbox_id": sandbox.id, "timeout": 0},
        "set_paused_retention": {"sandbox_id": sandbox.id, "seconds": 0},
        "set_network": {"sandbox_id": sandbox.id, "network": Network()},
        "pause": {"sandbox_id": sandbox.id},
        "resume": {"sandbox_id": sandbox.id},
        "connect": {"sandbox_id": sandbox.id, "timeout": 1},
        "samples": {"sandbox_id": sandbox.id},
        "logs": {"sandbox_id": sandbox.id},
        "snapshot": {"sandbox_id": sandbox.id},
        "get_snapshot": {"reference": snapshot.reference},
        "delete_snapshot": {"reference": snapshot.reference},
        "list_sandboxes": {},
        "list_snapshots": {},
        "templates": {},
    }


async def attempt(user, name, arguments):
    result = getattr(user, name)(**arguments)
    return await result if inspect.isawaitable(result) else result


async def test_no_call_escapes_the_team_or_the_policy(host, user):
    sandbox = await user.new()
    every = calls(sandbox, await user.snapshot(sandbox.id, name="ours"))
    assert {*every, "access_token"} == {
        name
        for name, method in inspect.getmembers(Core, inspect.isfunction)
        if not name.startswith("_") and "caller" in inspect.signature(method).parameters
    }
    stranger, powerless = host.new_user(), user.scoped(operations=["registry"])
    for name, arguments in every.items():
        with pytest.raises(ForbiddenError):
            await attempt(powerless, name, arguments)
        if arguments:
            with pytest.raises(NotFoundError):
                await attempt(stranger, name, arguments)
    assert not stranger.ids()
    assert not stranger.list_snapshots(name=f"{user.team}/ours").items


async def test_a_token_is_no_stronger_than_its_key(host, user):
    sandbox, other = await user.new(), await user.new()
    reader = user.scoped(operations=["read"], max_timeout_s=7)
    token = reader.access_token(sandbox)
    caller, _, _ = await host.core.enter(sandbox.id, token, Operation.READ)
    assert caller.command_timeout(None) == 7
    assert host.core.find_token(token.__eq__) == (sandbox.id, token)
    with pytest.raises(ForbiddenError):
        await host.core.enter(sandbox.id, token, Operation.EXEC)
    with pytest.raises(UnauthenticatedError):
        await host.core.enter(other.id, token, Operation.READ)
    host.access.revoke_key(reader.key.id)
    with pytest.raises(UnauthenticatedError, match="revoked"):
        await host.core.enter(sandbox.id, token, Operation.READ)
    token = user.access_token(sandbox)
    host.access.change_team(user.team, banned=True)
    with pytest.raises(ForbiddenError, match="banned"):
        await host.core.enter(sandbox.id, token, Operation.READ)


async def test_a_scoped_keys_ceilings(user):
    key = user.scoped(max_sandboxes=2, max_fork=2, max_vcpus=1, max_memory_mib=256)
    sandbox = await key.new(network=Network(full_egress=None))
    assert (sandbox.resources.cpus, sandbox.resources.memory_mib) == (1, 256)
    assert sandbox.network.full_egress is False
    for spec in ({"cpus": 2}, {"network": Network(full_egress=True)}):
        with pytest.raises(ForbiddenError):
            await key.new(**spec)
    with pytest.raises(ForbiddenError, match="fork of 3"):
        await key.fork(sandbox.id, count=3, timeout=60)
    await key.pause(sandbox.id)
    with pytest.raises(ForbiddenError, match="limit of 2 sandboxes"):
        await key.fork(sandbox.id, count=2, timeout=60)
    await key.kill(sandbox.id)
    await key.new()
    await key.new()


async def test_a_key_cannot_exec_or_delete_by_a_side_door(user):
    key = user.scoped(operations=["create", "snapshot"])
    sandbox = await key.new(timeout=600)
    await key.snapshot(sandbox.id, name="kept", memory=False)
    key.set_timeout(sandbox.id, 900)
    with pytest.raises(ForbiddenError, match="exec"):
        await key.new(service=ServiceSpec(["true"]))
    with pytest.raises(ForbiddenError, match="delete"):
        key.set_timeout(sandbox.id, 0)
    with pytest.raises(ForbiddenError, match="delete"):
        await key.snapshot(sandbox.id, name="kept")
