"""The daemon's client against a mock agent that breaks every rule."""

import asyncio
import json
import socket
import struct
from contextlib import suppress

import pytest

from keiki.core.agent import Agent, AgentError, AgentTimeoutError, Command, PathError
from keiki.errors import InvalidError
from keiki.guest.protocol import CHUNK, FAILURE, HEADER, MAX_BODY, MAX_HEAD, RECORD, REPLY

SUBSCRIBED = {"pid": 2, "offset": 0, "exit_delivered": False}
TINY = RECORD.pack(0, 1) + b"x"
ENTRY = {
    **dict.fromkeys(("name", "path", "permissions", "owner", "group"), ""),
    **dict.fromkeys(("size", "mode", "modified_ns"), 0),
    "kind": "file",
    "symlink_target": None,
    "metadata": {},
}


def frame(number, head, body=b"", kind=REPLY):
    head = head if isinstance(head, bytes) else json.dumps(head).encode()
    return HEADER.pack(kind, number, len(head), len(body)) + head + body


class Mock:
    """An agent that reads nothing."""

    def __init__(self, patience=30):
        near, self.socket = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.agent = Agent(lambda: near, patience=patience)

    async def answer(self, work, answers):
        """Run `work`, and send the next of `answers` whenever it has made a call."""
        task, connection = asyncio.ensure_future(work), self.agent._connection
        for number, answer in enumerate(answers, 1):
            while connection._last_number < number and not task.done():
                await asyncio.sleep(0)
            if task.done():
                break
            await asyncio.get_running_loop().sock_sendall(self.socket, answer)
        return await task

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.agent.close(AgentError("The test is over"))
        self.socket.close()


BROKEN = {
    "huge head": HEADER.pack(REPLY, 1, MAX_HEAD + 1, 0),
    "huge body": HEADER.pack(REPLY, 1, 0, MAX_BODY + 1),
    "noise": b"\xff" * 100,
    "no such call": frame(2, ENTRY),
    "no such kind": frame(1, ENTRY, kind=1),
    "not JSON": frame(1, b"{"),
    "not UTF-8": frame(1, json.dumps(ENTRY).encode().replace(b'""', b'"\xff"')),
    "half a character": frame(1, ENTRY | {"name": "\ud800"}),
    "deep": frame(1, b"[" * 50_000),
    "long number": frame(1, b'{"size":' + b"9" * 50_000 + b"}"),
    "wrong type": frame(1, ENTRY | {"size": "1"}),
    "out of range": frame(1, ENTRY | {"size": -1}),
    "shapeless failure": frame(1, {"code": 1}, kind=FAILURE),
}


@pytest.mark.parametrize("answer", BROKEN.values(), ids=BROKEN)
async def test_a_broken_answer_ends_the_connection(answer):
    with Mock() as mock:
        with pytest.raises(AgentError, match="broke the protocol"):
            await mock.answer(mock.agent.stat("/"), [answer])
        with pytest.raises(AgentError, match="broke the protocol"):
            await mock.agent.ping()


async def test_a_call_is_answered_only_once():
    with Mock() as mock:
        await mock.answer(mock.agent.ping(), [frame(1, None) * 1000])
        with pytest.raises(AgentError, match="belongs to no call"):
            await mock.agent.ping()


@pytest.mark.parametrize(("code", "error"), [("path", PathError), ("SystemExit", AgentError)])
async def test_a_failure_is_one_of_ours_and_is_short(code, error):
    with Mock() as mock, pytest.raises(error) as caught:
        await mock.answer(mock.agent.ping(), [frame(1, [code, "x" * 100_000], kind=FAILURE)])
    assert len(str(caught.value)) <= 8192


@pytest.mark.parametrize(
    "records",
    [b"", b"\0", RECORD.pack(9, 1) + b"x", RECORD.pack(0, 5) + b"x", bytes(6), TINY * 10_000],
    ids=["nothing", "cut header", "no such channel", "cut record", "empty record", "too many"],
)
async def test_malformed_output(records):
    with Mock() as mock, pytest.raises(AgentError, match="malformed"):
        answers = [frame(1, SUBSCRIBED), frame(2, None, records)]
        await mock.answer(mock.agent.run(Command(["true"])), answers)


@pytest.mark.parametrize("chunk", [b"", b"12345"])
async def test_a_download_neither_spins_nor_passes_its_limit(chunk):
    with Mock() as mock, pytest.raises(AgentError, match="wrong size"):
        answer = frame(1, {"entry": ENTRY, "done": False}, chunk)
        await mock.answer(mock.agent.read_file("/", limit=4), [answer])


async def test_a_list_without_end_is_cut_off():
    page = json.dumps({"items": [ENTRY | {"name": "x" * (3 << 20)}], "done": False}).encode()
    with Mock() as mock, pytest.raises(InvalidError, match="list has over"):
        await mock.answer(mock.agent.list_dir("/"), (frame(n, page) for n in range(1, 100)))


async def test_an_upload_does_not_pile_up_for_an_agent_that_answers_without_reading():
    taken = 0

    async def chunks():
        nonlocal taken
        while taken < 128 << 20:
            taken += CHUNK
            yield bytes(CHUNK)

    with Mock() as mock, pytest.raises(AgentError, match="has not read"):
        answers = (frame(n, None) for n in range(1, 1000))
        await mock.answer(mock.agent.write_file("/", chunks()), answers)
    assert taken < 32 << 20


@pytest.mark.parametrize("how", ["read", "urgent", "unread"])
async def test_a_descriptor_that_never_closes_does_not_hold_the_daemon(how):
    with socket.create_server(("127.0.0.1", 0)) as listener, Mock() as mock:
        with socket.create_connection(listener.getsockname()) as stuck:
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            stuck.setblocking(False)
            with suppress(BlockingIOError):
                for _ in range(1000):
                    stuck.send(bytes(1 << 20))
            mock.socket.send(b"\xff" * 10_000 * (how == "unread"))
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", stuck.fileno())
            mock.socket.sendmsg([b"x"], [rights], socket.MSG_OOB * (how == "urgent"))
        with pytest.raises(AgentError, match="no call" if how == "unread" else "descriptors"):
            await mock.agent.ping()


@pytest.mark.parametrize("answer", [b"", frame(1, None)[:-1]], ids=["nothing", "half a frame"])
async def test_silence_times_out_and_prevents_a_dump(answer):
    with Mock(patience=0.04) as mock:
        with pytest.raises(AgentTimeoutError):
            await mock.answer(mock.agent.ping(), [answer])
        with pytest.raises(AgentTimeoutError):
            async with mock.agent.detached():
                pytest.fail("The connection is still open")
