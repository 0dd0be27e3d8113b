"""Raw HTTP, for what the SDK will not send or does not show."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from e2b import Sandbox

from keiki.api.e2b.envd.framing import frame

STREAM = {"Content-Type": "application/connect+json"}


def in_parallel(function, items, threads=20):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def resident_bytes(server):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout


def forks_of(sandbox, count):
    copies = sandbox.fork(count=count, timeout=300)
    assert all(isinstance(copy, Sandbox) for copy in copies), copies
    return copies


def address(sandbox):
    """envd's headers for an SDK object, or for a sandbox as the API gives it."""
    if isinstance(sandbox, Sandbox):
        sandbox = {"sandboxID": sandbox.sandbox_id, "envdAccessToken": sandbox._envd_access_token}
    return {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}


def keyless(server, headers=None):
    return httpx.Client(base_url=server.url, headers=headers, timeout=120, verify=False)


def framed(*messages):
    return b"".join(frame(json.dumps(message).encode()) for message in messages)


def frames_in(chunks):
    """Yield each frame's flags and JSON as it arrives."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            yield data[0], json.loads(data[5:end])
            del data[:end]
    assert not data, "the stream ends inside a frame"


def unframed(data):
    """A finished stream's messages, and its trailer."""
    frames = list(frames_in([data]))
    assert [flags for flags, _ in frames] == [0] * (len(frames) - 1) + [2]
    return [message for _, message in frames[:-1]], frames[-1][1]


def call_stream(client, method, *messages, headers=None):
    headers = {**STREAM, **(headers or {})}
    reply = client.post(f"/{method}", content=framed(*messages), headers=headers)
    assert reply.status_code == 200, reply.text
    return unframed(reply.content)


def start_post(server, path, headers, body, length=None):
    """A socket that has sent a request, or with `length` only the start of one."""
    url = httpx.URL(server.url)
    headers = {"Host": url.netloc.decode(), "Content-Length": length or len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
    return connection


def refusal(reply, status):
    """The message of an error, which must have this status and E2B's shape."""
    assert reply.status_code == status, reply.text
    assert reply.headers["Content-Type"].startswith("application/json")
    body = reply.json()
    assert body["code"] == status
    assert set(body) <= {"code", "message", "error_code"}
    return body["message"]
