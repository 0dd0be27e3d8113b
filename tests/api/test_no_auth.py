"""A server with --no-auth serves local programs, and no web page but its own."""

import httpx
import pytest

from tests.harness import Crucible


@pytest.fixture(scope="module")
def keyless(start_session_server):
    server = start_session_server("--no-auth")
    yield server
    assert server.stop() == 0


@pytest.fixture(params=["url", "crucible_url"])
def client(request, keyless):
    with httpx.Client(base_url=getattr(keyless, request.param), verify=False) as client:
        yield client


def test_fork_needs_no_key(keyless):
    crucible = Crucible(keyless.crucible_url)
    (fork,) = crucible.fork(crucible.snapshot(crucible.create()["id"])["id"])
    assert crucible.exec(fork["id"], "echo", "hi").stdout == b"hi\n"


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:7878"])
def test_loopback_names_are_served(client, host):
    assert client.get("/sandboxes", headers={"Host": host}).status_code == 200


def test_the_servers_own_pages_are_served(client):
    headers = {"Origin": str(client.base_url).rstrip("/"), "Sec-Fetch-Site": "same-origin"}
    assert client.get("/sandboxes", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("header", "value", "cause"),
    [
        ("Host", "example.test", "Host"),
        ("Host", "localhost.example.test", "Host"),
        ("Host", "127.0.0.1.example.test:80", "Host"),
        ("Host", "localhost@example.test", "Host"),
        ("Origin", "https://example.test", "Origin"),
        ("Origin", "http://127.0.0.1:1", "Origin"),
        ("Origin", "null", "Origin"),
        ("Sec-Fetch-Site", "cross-site", "another site"),
        ("Sec-Fetch-Site", "same-site", "another site"),
    ],
)
def test_foreign_requests_are_refused(keyless, client, header, value, cause):
    before = keyless.sandbox_ids()
    for method, path in [("GET", "/sandboxes"), ("POST", "/sandboxes"), ("GET", "/openapi.json")]:
        reply = client.request(method, path, headers={header: value}, json={"templateID": "base"})
        assert reply.status_code == 403
        assert cause in reply.text
    assert keyless.sandbox_ids() == before


def test_a_server_with_keys_answers_under_any_name(server):
    headers = {"Host": "example.test", "Origin": "https://example.test"}
    for client in (server.api, server.crucible):
        assert client.get("/sandboxes", headers=headers).status_code == 200
