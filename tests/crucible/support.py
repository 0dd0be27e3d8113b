"""What several of these modules need."""

import json
import socket

from tests.harness.crucible import HEADER

UNKNOWN_SANDBOX = "sbx_0000000000000"
UNKNOWN_SNAPSHOT = "snap_ab12cd34"


def shell(client, sandbox_id, script, **body):
    """The text that a script prints. It must succeed."""
    result = client.exec(sandbox_id, "sh", "-c", script, **body)
    assert result.exit_code == 0, result
    return result.stdout.decode()


def is_running(client, sandbox_id, command_line):
    return client.exec(sandbox_id, "pgrep", "-xf", command_line).exit_code == 0


def listed(client):
    return {sandbox["id"] for sandbox in client.get("/sandboxes").json()["sandboxes"]}


def assert_refused(reply, status, cause="", code=None):
    assert reply.status_code == status, reply.text
    assert cause in reply.json()["error"]
    assert code is None or reply.json()["code"] == code


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def frame(kind, payload=b""):
    return HEADER.pack(kind, len(payload)) + payload


def raw_post(client, path, body):
    """A socket on which the request has been sent, as crucible's Go client sends it."""
    url, content = client.base_url, json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {url.host}:{url.port}\r\nConnection: close\r\n"
        f"Authorization: {client.headers['Authorization']}\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    connection = socket.create_connection((url.host, url.port), timeout=120)
    connection.sendall(head.encode() + content)
    return connection
