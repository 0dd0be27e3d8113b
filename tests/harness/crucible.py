"""A small client of crucible's API."""

import json
import struct
from dataclasses import dataclass

import httpx

STDOUT, STDERR, EXIT = 1, 2, 3
HEADER = struct.Struct(">B3xI")


@dataclass(frozen=True)
class ExecResult:
    stdout: bytes
    stderr: bytes
    exit: dict

    @property
    def exit_code(self):
        return self.exit["exit_code"]


def split_frames(data):
    """The (type, payload) pairs of an exec stream."""
    frames, start = [], 0
    while start < len(data):
        kind, size = HEADER.unpack_from(data, start)
        start += HEADER.size + size
        assert start <= len(data), "the stream ends inside a frame"
        frames.append((kind, data[start - size : start]))
    return frames


class Crucible(httpx.Client):
    """An httpx client with the base URL and key set, and shorthands that assert success."""

    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, timeout=120, verify=False)

    def create(self, **body):
        return self._post("/sandboxes", body, 201).json()

    def snapshot(self, sandbox_id):
        return self._post(f"/sandboxes/{sandbox_id}/snapshot", None, 201).json()

    def fork(self, snapshot_id, **body):
        return self._post(f"/snapshots/{snapshot_id}/fork", body, 201).json()["sandboxes"]

    def exec(self, sandbox_id, *cmd, **body):
        reply = self._post(f"/sandboxes/{sandbox_id}/exec", {"cmd": cmd, **body}, 200)
        *output, (last, result) = split_frames(reply.content)
        assert last == EXIT
        stdout, stderr = (b"".join(p for k, p in output if k == kind) for kind in (STDOUT, STDERR))
        return ExecResult(stdout, stderr, json.loads(result))

    def _post(self, path, body, status):
        reply = self.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply
