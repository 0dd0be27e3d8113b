"""exec: one-shot, hijacked and over a WebSocket."""

import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import pytest

from tests.crucible.support import (
    UNKNOWN_SANDBOX,
    assert_refused,
    frame,
    is_running,
    raw_post,
    shell,
)
from tests.harness import wait_until
from tests.harness.crucible import EXIT, HEADER, STDERR, STDOUT, split_frames

STDIN, STDIN_CLOSE = 4, 5
HIJACK_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\n\r\n"


def outcome(stream):
    """A finished stream's stdout and result."""
    *output, (last, result) = split_frames(stream)
    assert last == EXIT
    assert all(kind in (STDOUT, STDERR) and len(data) <= 65536 for kind, data in output)
    return b"".join(data for kind, data in output if kind == STDOUT), json.loads(result)


def test_output_and_result(crucible, box):
    script = r"printf 'out\377\0'; printf err >&2; cat; exit 7"
    result = crucible.exec(box, "sh", "-c", script)
    assert (result.stdout, result.stderr, result.exit_code) == (b"out\xff\0", b"err", 7)
    assert set(result.exit) == {"exit_code", "duration_ms", "usage"}
    assert result.exit["usage"]["peak_memory_bytes"] > 0


def test_it_runs_as_root_with_no_shell(crucible, box):
    assert crucible.exec(box, "echo", "$HOME; *", "é").stdout.decode() == "$HOME; * é\n"
    assert shell(crucible, box, "id -u; pwd; echo $HOME") == "0\n/\n/root\n"
    assert shell(crucible, box, "pwd; echo $A", cwd="/tmp", env={"A": "b=c"}) == "/tmp\nb=c\n"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "cmd"),
        ({"cmd": []}, "cmd"),
        ({"cmd": [""]}, "cmd"),
        ({"cmd": "ls"}, "cmd"),
        ({"cmd": ["echo", "a\0b"]}, "cmd.1 contains a NUL"),
        ({"cmd": ["true"], "env": {"A=B": ""}}, "A=B"),
    ],
)
def test_bad_requests(crucible, box, body, cause):
    assert_refused(crucible.post(f"/sandboxes/{box}/exec", json=body), 400, cause)


def test_a_command_that_cannot_start(crucible, box):
    for result in (crucible.exec(box, "/nowhere"), crucible.exec(box, "true", cwd="/nowhere")):
        assert result.exit_code == -1
        assert "/nowhere" in result.exit["error"]


def test_signals_and_timeouts(crucible, box):
    ended = crucible.exec(box, "sh", "-c", "kill $$").exit
    assert (ended["exit_code"], ended["signal"], "timed_out" in ended) == (-1, "SIGTERM", False)
    ended = crucible.exec(box, "sh", "-c", "sleep 601 & wait", timeout_s=1).exit
    assert (ended["exit_code"], ended["signal"], ended["timed_out"]) == (-1, "SIGKILL", True)
    wait_until(lambda: not is_running(crucible, box, "sleep 601"))


@contextmanager
def streaming(crucible, sandbox_id, script):
    """The pieces of a one-shot exec's reply."""
    body = {"cmd": ["sh", "-c", script]}
    with crucible.stream("POST", f"/sandboxes/{sandbox_id}/exec", json=body) as reply:
        assert reply.headers["Content-Type"] == "application/octet-stream"
        yield reply.iter_bytes()


def test_a_slow_reader_gets_every_byte_across_a_snapshot(crucible, box):
    expected = shell(crucible, box, "seq 5000000 | sha256sum").split()[0]
    with streaming(crucible, box, "seq 5000000") as pieces:
        first = next(pieces)
        crucible.snapshot(box)
        stdout, result = outcome(first + b"".join(pieces))
    assert (hashlib.sha256(stdout).hexdigest(), result["exit_code"]) == (expected, 0)


def test_leaving_kills_the_group(crucible, box):
    with streaming(crucible, box, "sleep 602 & echo started; wait") as pieces:
        assert next(pieces) == frame(STDOUT, b"started\n")
        wait_until(lambda: is_running(crucible, box, "sleep 602"))
    wait_until(lambda: not is_running(crucible, box, "sleep 602"))


def test_a_deleted_sandbox_ends_the_stream_with_an_error(crucible):
    sandbox_id = crucible.create()["id"]
    with streaming(crucible, sandbox_id, "sleep 600") as pieces:
        crucible.delete(f"/sandboxes/{sandbox_id}")
        _, result = outcome(b"".join(pieces))
    assert result["exit_code"] == -1
    assert result["error"]


@contextmanager
def hijack(crucible, sandbox_id, *cmd):
    """The socket to write frames to, and a file to read them from."""
    path = f"/sandboxes/{sandbox_id}/exec?stdin=1"
    with raw_post(crucible, path, {"cmd": cmd}) as connection, connection.makefile("rb") as replies:
        assert replies.read(len(HIJACK_HEAD)) == HIJACK_HEAD
        yield connection, replies


def test_hijacked_conversation_goes_on_across_a_snapshot(crucible, box):
    with hijack(crucible, box, "sh", "-c", "cat; exit 3") as (connection, replies):
        for line in (b"one\n", b"two\n"):
            connection.sendall(frame(99, b"skipped") + frame(STDIN, line))
            assert replies.read(HEADER.size + len(line)) == frame(STDOUT, line)
            crucible.snapshot(box)
        connection.sendall(frame(STDIN_CLOSE))
        stdout, result = outcome(replies.read())
    assert (stdout, result["exit_code"]) == (b"", 3)


def test_hijacked_bulk_in_both_directions(crucible, box):
    data = random.Random(0).randbytes(16 << 20)
    sent = b"".join(frame(STDIN, data[at : at + 65536]) for at in range(0, len(data), 65536))
    with hijack(crucible, box, "cat") as (connection, replies), ThreadPoolExecutor() as pool:
        pool.submit(connection.sendall, sent + frame(STDIN_CLOSE))
        stdout, result = outcome(replies.read())
    assert (stdout == data, result["exit_code"]) == (True, 0)


def test_hijacked_result_arrives_although_input_is_left_over(crucible, box):
    with hijack(crucible, box, "head", "-c1") as (connection, replies):
        connection.sendall(frame(STDIN, b"x" * 65536) * 200)
        stdout, result = outcome(replies.read())
    assert (stdout, result["exit_code"]) == (b"x", 0)


def test_hijacked_failures(crucible, box):
    reply = crucible.post(f"/sandboxes/{UNKNOWN_SANDBOX}/exec?stdin=1", json={"cmd": ["cat"]})
    assert_refused(reply, 404)
    with hijack(crucible, box, "/nowhere") as (_, replies):
        assert "/nowhere" in outcome(replies.read())[1]["error"]
    with hijack(crucible, box, "sleep", "603") as (connection, replies):
        connection.sendall(HEADER.pack(STDIN, 65537))
        assert "65536" in outcome(replies.read())[1]["error"]
    wait_until(lambda: not is_running(crucible, box, "sleep 603"))


def test_leaving_a_hijacked_exec_kills_it(crucible, box):
    with hijack(crucible, box, "sleep", "604"):
        assert is_running(crucible, box, "sleep 604")
    wait_until(lambda: not is_running(crucible, box, "sleep 604"))


@asynccontextmanager
async def websocket(server, sandbox_id):
    url = f"{server.crucible_url}/sandboxes/{sandbox_id}/exec"
    headers = {"Authorization": f"Bearer {server.key}"}
    async with aiohttp.ClientSession(headers=headers) as session, session.ws_connect(url) as socket:
        yield socket


@pytest.mark.parametrize("text", [True, False])
async def test_websocket_frames_may_be_split_anywhere(server, box, text):
    request = json.dumps({"cmd": ["sh", "-c", "wc -c; exit 4"]})
    sent = frame(STDIN, b"x" * 65536) * 17 + frame(STDIN_CLOSE)
    async with websocket(server, box) as socket:
        await (socket.send_str(request) if text else socket.send_bytes(request.encode()))
        for piece in (sent[:3], sent[3 : 3 + (1 << 20)], sent[3 + (1 << 20) :]):
            await socket.send_bytes(piece)
        stdout, result = outcome(b"".join([message.data async for message in socket]))
        assert (int(stdout), result["exit_code"], socket.close_code) == (17 * 65536, 4, 1000)


@pytest.mark.parametrize("request_", ["{", '{"cmd": []}', '{"cmd": ["a"], "env": {"%s=": ""}}'])
async def test_websocket_closes_on_a_bad_request(server, box, request_):
    async with websocket(server, box) as socket:
        await socket.send_str(request_.replace("%s", "é" * 100))
        message = await socket.receive()
    assert (message.type, message.data) == (aiohttp.WSMsgType.CLOSE, 1008)
    assert "request body" in message.extra


async def test_websocket_refusals_precede_the_upgrade(server, crucible, box):
    assert_refused(crucible.get(f"/sandboxes/{box}/exec"), 426, "WebSocket")
    with pytest.raises(aiohttp.WSServerHandshakeError) as caught:
        async with websocket(server, UNKNOWN_SANDBOX):
            pass
    assert caught.value.status == 404


async def test_closing_the_websocket_kills_the_command(server, crucible, box):
    async with websocket(server, box) as socket:
        await socket.send_json({"cmd": ["sleep", "605"]})
        wait_until(lambda: is_running(crucible, box, "sleep 605"))
    wait_until(lambda: not is_running(crucible, box, "sleep 605"))
