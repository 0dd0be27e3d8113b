"""Whatever goes wrong, each listener answers in its own dialect's shape."""

import gzip
import json
import socket
from http.client import HTTPResponse

import httpx
import pytest

from keiki.api.common import MAX_JSON_BYTES


@pytest.fixture(params=["e2b", "crucible"])
def refusal(request, server):
    """Sends a request to one listener, checks the error's shape, and gives (reply, message)."""

    def send(method, path, **options):
        client = server.api if request.param == "e2b" else server.crucible
        reply = client.request(method, path, **options)
        assert reply.headers["Content-Type"].startswith("application/json")
        body = reply.json()
        if request.param == "e2b":
            assert body["code"] == reply.status_code
            return reply, body["message"]
        assert set(body) <= {"error", "code"}
        return reply, body["error"]

    return send


def test_unknown_route(refusal):
    reply, message = refusal("GET", "/no/such/%ff%00thing")
    assert reply.status_code == 404
    assert "/no/such/" in message


def test_wrong_method(refusal):
    reply, message = refusal("PATCH", "/sandboxes")
    assert reply.status_code == 405
    assert set(reply.headers["Allow"].split(", ")) == {"GET", "POST"}
    assert "PATCH" in message


@pytest.mark.parametrize("form", ["sized", "chunked", "compressed"])
def test_oversized_body(refusal, form):
    body = b'{"padding": "%b"}' % (b"x" * MAX_JSON_BYTES)
    options = {
        "sized": {"content": body},
        "chunked": {"content": iter([body[:100], body[100:]])},
        "compressed": {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    }
    reply, message = refusal("POST", "/sandboxes", **options[form])
    assert reply.status_code == 400
    assert str(MAX_JSON_BYTES) in message


def test_body_that_is_not_in_its_stated_encoding(refusal):
    headers = {"Content-Encoding": "gzip", "Connection": "close"}
    reply, message = refusal("POST", "/sandboxes", content=b'{"not": "gzip"}', headers=headers)
    assert reply.status_code == 400
    assert "gzip" in message


def test_unknown_expectation(refusal):
    reply, message = refusal("POST", "/sandboxes", headers={"Expect": "nothing"})
    assert reply.status_code == 417
    assert "Expect" in message


def test_a_long_url_gets_the_error_shape_of_its_route(server):
    reply = server.api.get("/volumecontent/x/path", params={"path": "x" * 40_000})
    assert (reply.status_code, type(reply.json()["code"])) == (400, str)
    assert "32768" in reply.json()["message"]


def test_malformed_json(refusal):
    reply, message = refusal("POST", "/sandboxes", content=b'{"a": "\\ud800"}')
    assert reply.status_code == 400
    assert "surrogate" in message


@pytest.mark.parametrize("sandbox_id", ["%00", "%ff", "%7Bx%7D", "a%2Fb"])
def test_malformed_id(refusal, sandbox_id):
    reply, _ = refusal("GET", f"/sandboxes/{sandbox_id}")
    assert reply.status_code == 400


@pytest.mark.parametrize("listener", ["url", "crucible_url"])
@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"GET /%b HTTP/1.1" % (b"x" * 40_000), "32768"),
        (b"GET /%b HTTP/1.1" % (b"x" * 270_000), "32768"),
        (b"GET / HTTP/1.1\r\nX-API-Key: secret%b" % (b"x" * 40_000), "32768"),
        (b"GET / HTTP/1.1\r\nX-API-Key: secret\0", "header"),
        (b"POST / HTTP/1.1\r\nContent-Length: -1", "Content-Length"),
        (b"\x16\x03\x01", "malformed"),
    ],
    ids=["long URL", "huge URL", "long header", "NUL in a header", "negative length", "TLS"],
)
def test_malformed_http(server, listener, head, cause):
    url = httpx.URL(getattr(server, listener))
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(head + b"\r\nHost: localhost\r\n\r\n")
        with HTTPResponse(connection) as reply:
            reply.begin()
            body = json.load(reply)
    message = body["message" if listener == "url" else "error"]
    assert reply.status == 400
    assert cause in message
    assert "secret" not in message
