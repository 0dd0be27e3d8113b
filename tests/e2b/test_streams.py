"""Streams and transfers: slow readers, floods, and checkpoints taken in their midst."""

import random
import zlib
from contextlib import contextmanager

import pytest
from e2b import Sandbox
from pybase64 import b64decode

from keiki.guest.entries import STAGING_PREFIX
from tests.e2b.support import STREAM, forks_of, framed, frames_in, output, resident_bytes
from tests.harness import wait_until

MIB = 1 << 20
# Bytes that are not text, and in which no loss or repeat could hide.
FLOOD = """
import random, sys
block = random.Random(0).randbytes((1 << 20) - 4)
sys.stdin.readline()
for number in range(int(sys.argv[1])):
    sys.stdout.buffer.write(number.to_bytes(4) + block)
open("done", "w")
"""


def blocks(mebibytes):
    block = random.Random(0).randbytes(MIB - 4)
    return (number.to_bytes(4) + block for number in range(mebibytes))


def checksum(pieces):
    size = crc = 0
    for piece in pieces:
        size, crc = size + len(piece), zlib.crc32(piece, crc)
    return size, crc


class Subscriber:
    """It reads from its socket only while it is iterated."""

    def __init__(self, reply):
        self._frames = frames_in(reply.iter_raw())
        self.pid = next(self._frames)[1]["event"]["start"]["pid"]
        self.error = self.exit_code = None

    def __iter__(self):
        for _, message in self._frames:
            match message:
                case {"event": {"data": {"stdout": data}}}:
                    yield b64decode(data)
                case {"event": {"end": {"exitCode": code}}}:
                    self.exit_code = code
                case {"error": {"code": code}}:
                    self.error = code


@contextmanager
def subscribe(envd, method, process):
    options = {"content": framed({"process": process}), "headers": STREAM}
    with envd.stream("POST", f"/process.Process/{method}", **options) as reply:
        yield Subscriber(reply)


def flood(envd, mebibytes):
    """It waits for a line of input."""
    return subscribe(envd, "Start", {"cmd": "python3", "args": ["-c", FLOOD, str(mebibytes)]})


def interrupted(pieces, *actions):
    """The same pieces, with one action after each of the first."""
    actions = list(actions)
    for piece in pieces:
        yield piece
        if actions:
            actions.pop(0)()
    assert not actions


@pytest.mark.parametrize("mebibytes", [128, pytest.param(1024, marks=pytest.mark.heavy)])
def test_a_stalled_subscriber_holds_up_nobody_and_no_memory(server, sandbox, envd, mebibytes):
    def agent_bytes():
        return int(output(sandbox, "awk '/^RssAnon/ {print $2}' /proc/1/status")) << 10

    def watched(pieces):
        for number, piece in enumerate(pieces):
            if number % 64 == 63:
                assert resident_bytes(server) < baselines[0] + 48 * MIB
                assert agent_bytes() < baselines[1] + 32 * MIB
            yield piece

    baselines = resident_bytes(server), agent_bytes()
    with flood(envd, mebibytes) as stalled:
        with subscribe(envd, "Connect", {"pid": stalled.pid}) as eager:
            sandbox.commands.send_stdin(eager.pid, "\n")
            assert checksum(watched(eager)) == checksum(blocks(mebibytes))
        assert (eager.exit_code, eager.error) == (0, None)

        received = b"".join(stalled)
        assert received == b"".join(blocks(len(received) // MIB + 1))[: len(received)]
        assert (stalled.exit_code, stalled.error) == (None, "data_loss")


def test_a_command_goes_on_when_its_only_subscriber_has_gone(sandbox, envd):
    with flood(envd, 64) as subscriber:
        sandbox.commands.send_stdin(subscriber.pid, "\n")
        assert next(iter(subscriber))
    wait_until(lambda: sandbox.files.exists("done"))


def checkpoints(sandbox):
    def snapshot():
        assert Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)

    return lambda: forks_of(sandbox, 2), snapshot


def test_output_crosses_forks_and_snapshots_exactly(sandbox, envd):
    with flood(envd, 48) as subscriber:
        sandbox.commands.send_stdin(subscriber.pid, "\n")
        assert checksum(interrupted(subscriber, *checkpoints(sandbox))) == checksum(blocks(48))
    assert subscriber.exit_code == 0


def test_transfers_cross_forks_and_snapshots_and_leave_no_part_in_a_copy(sandbox, envd):
    def staged(member):
        return output(member, f"ls -A / | grep -F {STAGING_PREFIX} || true")

    def fork_in_mid_upload():
        wait_until(lambda: staged(sandbox), "the upload to start")
        (copy,) = forks_of(sandbox, 1)
        assert not staged(copy)
        assert not copy.files.exists("data")

    body = interrupted(blocks(48), fork_in_mid_upload)
    raw = {"Content-Type": "application/octet-stream"}
    envd.post("/files?path=data", content=body, headers=raw).raise_for_status()
    with envd.stream("GET", "/files?path=data") as reply:
        pieces = interrupted(reply.iter_raw(), *checkpoints(sandbox))
        assert checksum(pieces) == checksum(blocks(48))


def test_small_writes_keep_their_order_and_their_channel(envd):
    script = "for i in $(seq 2000); do echo $i; echo -$i >&2; done"
    start = framed({"process": {"cmd": "sh", "args": ["-c", script]}})
    reply = envd.post("/process.Process/Start", content=start, headers=STREAM)
    seen = {"stdout": b"", "stderr": b""}
    for _, message in frames_in([reply.content]):
        for channel, data in message.get("event", {}).get("data", {}).items():
            seen[channel] += b64decode(data)
    assert list(map(int, seen["stdout"].split())) == list(range(1, 2001))
    assert list(map(int, seen["stderr"].split())) == list(range(-1, -2001, -1))
