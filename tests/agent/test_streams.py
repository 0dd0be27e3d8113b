"""Output and transfers across detaches and forks, and readers that are slow or gone."""

import asyncio
import random

import pytest
from aiohttp.test_utils import make_mocked_request

from keiki.api.common import StatusError
from keiki.api.e2b.envd.rpc import with_keepalives
from keiki.core.agent import AgentError, Command, OverrunError
from keiki.core.guest import stop_guest
from keiki.guest.output import KEPT, LAG, WINDOW
from tests.agent.guests import numbers, rest, take
from tests.harness import eventually

AFTER_GO = "until [ -e /tmp/go ]; do sleep 0.02; done"


async def detach_until_done(agent, work):
    """The result of `work`, which is interrupted all the way."""
    task, detaches = asyncio.ensure_future(work), 0
    while not task.done():
        async with agent.detached():
            detaches += 1
            await asyncio.sleep(0)
    assert detaches > 1
    return task.result()


async def has_ended(guest, pid):
    return pid not in [each.pid for each in await guest.agent.list_processes()]


async def test_input_and_output_have_no_gap_or_repeat_across_detaches(guest):
    agent, data = guest.agent, random.Random(0).randbytes(6 << 20)
    stream = await agent.start(Command(["cat"], stdin=True))

    async def feed():
        await agent.send_input(stream.pid, data)
        await agent.close_stdin(stream.pid)

    _, (output, exit) = await detach_until_done(agent, asyncio.gather(feed(), rest(stream)))
    assert (output == data, exit.code) == (True, 0)


async def test_files_have_no_gap_or_repeat_across_detaches(guest):
    agent, data = guest.agent, random.Random(1).randbytes((9 << 20) + 1)

    async def round_trip():
        await agent.write_file("/tmp/file", data)
        return b"".join([chunk async for chunk in await agent.read_file("/tmp/file")])

    assert (await detach_until_done(agent, round_trip()) == data) is True


async def test_a_fork_in_mid_transfer_spares_the_source_and_leaves_the_copy_clean(guests, guest):
    data = random.Random(2).randbytes(8 << 20)
    await guest.agent.write_file("/tmp/old", data)
    download, stream = await guest.agent.read_file("/tmp/old"), await guest.start("seq 500000")
    chunks, output = [await anext(download), await anext(download)], await take(stream, 1)
    copies = []

    async def pieces():
        yield data[: 4 << 20]
        copies.append(await guests.fork(guest))
        yield data[4 << 20 :]

    await guest.agent.write_file("/tmp/new", pieces())
    await guest.shell("cmp /tmp/old /tmp/new")
    assert (b"".join(chunks + [chunk async for chunk in download]) == data) is True
    assert (output + (await rest(stream))[0] == numbers(1, 500000)) is True
    assert await copies[0].shell("ls /tmp; ls -a / | grep upload; true") == "old\n"


async def test_a_copy_gives_the_undelivered_output_once_and_then_the_exit(guests, guest):
    stream = await guest.start(f"seq 50; {AFTER_GO}; seq 51 100; exit 7", kill_on_close=True)
    assert await take(stream, len(numbers(1, 50))) == numbers(1, 50)
    copy = await guests.fork(guest)
    for each in (guest, copy):
        await each.shell("touch /tmp/go")
    await eventually(lambda: has_ended(copy, stream.pid))
    for attached, expected in ((stream, numbers(51, 100)), (None, numbers(51, 100)), (None, b"")):
        output, exit = await rest(attached or await copy.agent.attach(stream.pid))
        assert (output, exit.code) == (expected, 7)


async def two_pieces_in_one_reply(guest):
    """A stream that has taken "first" and been sent "second"."""
    script = f"{AFTER_GO}; printf first; printf second >&2; touch /tmp/done; exec sleep 600"
    stream = await guest.start(script)
    await guest.shell("touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.02; done")
    assert ((await anext(stream)).data, stream.ready) == (b"first", True)
    return stream


async def test_a_copy_starts_where_a_reader_stood_within_a_reply(guests, guest):
    stream = await two_pieces_in_one_reply(guest)
    copy = await guests.fork(guest)
    for each in (stream, await copy.agent.attach(stream.pid)):
        assert (await anext(each)).data == b"second"


async def test_a_calls_deadline_does_not_cut_a_reply_in_two(guest):
    stream = await two_pieces_in_one_reply(guest)
    items = with_keepalives(make_mocked_request("POST", "/"), stream, 1e-9)
    assert (await anext(items)).data == b"second"
    with pytest.raises(StatusError, match="deadline"):
        await anext(items)


async def test_output_that_a_pause_keeps_is_not_also_given_to_the_old_stream(guests, guest):
    stream = await two_pieces_in_one_reply(guest)
    checkpoint = await stop_guest(guest.machine, guest.agent, AgentError("paused"), memory=True)
    try:
        resumed = await guests.start(checkpoint)
    finally:
        checkpoint.release()
    with pytest.raises(AgentError, match="paused"):
        await anext(stream)
    assert (await anext(await resumed.agent.attach(stream.pid))).data == b"second"


async def test_a_copy_of_a_flood_loses_nothing_that_its_pipe_held(guests, guest):
    stream = await guest.start("seq 450000 >/tmp/all; exec cat /tmp/all")
    output = await take(stream, 1)

    async def is_blocked():
        return "pipe_write" in await guest.shell(f"cat /proc/{stream.pid}/wchan")

    await eventually(is_blocked)
    size = f"import fcntl; print(fcntl.fcntl(open('/proc/{stream.pid}/fd/1', 'w'), 1032))"
    assert int(await guest.shell(f'python3 -Sc "{size}"')) > 64 << 10
    copy = await guests.fork(guest)
    for each in (stream, await copy.agent.attach(stream.pid)):
        assert (output + (await rest(each))[0] == numbers(1, 450000)) is True


async def test_a_kill_returns_once_the_command_is_gone(guest):
    slow_to_die = "import time; heap = b'x' * (200 << 20); print(flush=True); time.sleep(600)"
    stream = await guest.agent.start(Command(["python3", "-Sc", slow_to_die]))
    await take(stream, 1)
    await guest.agent.signal(stream.pid, 9)
    assert await has_ended(guest, stream.pid)


async def test_a_stream_that_is_closed_and_opened_again_goes_on_where_it_was(guest):
    stream = await guest.start("seq 200000", tag="counter")
    output = await take(stream, 100_000)
    stream.close()
    output += (await rest(await guest.agent.attach("counter")))[0]
    assert (output == numbers(1, 200000)) is True


async def test_a_slow_reader_holds_back_its_own_command_and_nothing_else(guest):
    before = await guest.agent_kib()
    async with await guest.start("exec yes") as stream:
        await take(stream, 1)

        async def is_blocked():
            return "pipe_write" in await guest.shell(f"cat /proc/{stream.pid}/wchan")

        await eventually(is_blocked)
        assert await guest.shell("seq 1000") == numbers(1, 1000).decode()
        assert (await guest.agent_kib() - before) << 10 < 8 * WINDOW
        assert set(await take(stream, 4 * WINDOW)) == set(b"y\n")


async def test_a_dead_reader_is_cut_off_and_stalls_no_other(guest):
    before, size = await guest.agent_kib(), 8 * LAG
    dead = await guest.start(f"{AFTER_GO}; head -c {size} /dev/zero")
    alive = await guest.agent.attach(dead.pid)
    await guest.shell("touch /tmp/go")
    output, exit = await rest(alive)
    assert (len(output), exit.code) == (size, 0)
    assert (await guest.agent_kib() - before) << 10 < 3 * LAG
    with pytest.raises(OverrunError, match="behind"):
        await rest(dead)


async def test_with_no_reader_a_command_runs_on_and_its_tail_is_kept(guest):
    stream = await guest.start("seq 1000000")
    stream.close()
    await eventually(lambda: has_ended(guest, stream.pid))
    output, exit = await rest(await guest.agent.attach(stream.pid))
    assert (numbers(1, 1000000).endswith(output), exit.code) == (True, 0)
    assert KEPT // 2 < len(output) <= KEPT
