"""Receivers are on this run's own loopback, which one server is told to open."""

import base64
import hashlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from e2b import Sandbox

from tests.e2b.support import refusal
from tests.harness import wait_until
from tests.harness.callers import api_of, new_key

CREATED, KILLED = "sandbox.lifecycle.created", "sandbox.lifecycle.killed"
OPEN = ("--allow-private", "127.0.0.1")
SECRET = "a secret for signatures"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.status
        self.server.requests.append((self.path, self.headers, body, status))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.status, receiver.requests = 200, []
        receiver.url = f"http://localhost:{receiver.server_port}/hook?a=%2F"
        threading.Thread(target=receiver.serve_forever, args=(0.02,)).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def sender(start_session_server):
    sender = start_session_server(*OPEN)
    yield sender
    assert sender.stop() == 0


@pytest.fixture
def hook(sender, receiver):
    reply = sender.api.post("/events/webhooks", json=webhook(receiver.url))
    assert reply.status_code == 201, reply.text
    yield f"/events/webhooks/{reply.json()['id']}"
    sender.api.delete(f"/events/webhooks/{reply.json()['id']}")


def webhook(url, **changes):
    fields = {"name": "mine", "events": [CREATED, KILLED], "signatureSecret": SECRET}
    return {"url": url, **fields, **changes}


def signed(secret, body):
    return base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).decode().rstrip("=")


def attempts(sender, hook):
    found = sender.api.get(f"{hook}/deliveries").raise_for_status().json()["data"]
    return [attempt for delivery in found for attempt in delivery["attempts"]]


def test_subscribed_events_arrive_signed_and_in_order(sender, receiver, hook):
    sandbox = Sandbox.create(metadata={"job": "7"}, **sender.sdk)
    sandbox.set_timeout(60)
    sandbox.kill()
    wait_until(lambda: len(attempts(sender, hook)) == 2)

    events = [json.loads(body) for _, _, body, _ in receiver.requests]
    assert [event["type"] for event in events] == [CREATED, KILLED]
    assert events[0]["sandbox_id"] == sandbox.sandbox_id
    assert events[0]["event_data"]["sandbox_metadata"] == {"job": "7"}
    for path, headers, body, _ in receiver.requests:
        assert path == "/hook?a=%2F"
        assert headers["e2b-signature"] == signed(SECRET, body)
        assert headers["e2b-signature-version"] == "v1"
        assert hook.endswith(headers["e2b-webhook-id"])

    first = sender.api.get(f"{hook}/deliveries", params={"limit": 1}).json()
    rest = sender.api.get(f"{hook}/deliveries", params={"cursor": first["nextCursor"]}).json()
    assert [each["eventType"] for each in first["data"] + rest["data"]] == [KILLED, CREATED]
    assert rest["nextCursor"] is None


def test_retries_outlive_the_server_and_obey_its_new_rules(sender, receiver, hook):
    sender.api.patch(hook, json={"events": [KILLED]}).raise_for_status()
    receiver.status = 307
    Sandbox.create(**sender.sdk).kill()
    failed = wait_until(lambda: attempts(sender, hook))[0]
    assert (failed["status"], failed["responseHttpStatusCode"]) == ("failed", 307)

    last = Sandbox.create(**sender.sdk).sandbox_id
    sender.stop(signal.SIGKILL)
    receiver.status, seen = 200, len(receiver.requests)
    sender.start("--allow-private", "mirror.example")
    wait_until(lambda: "--allow-private" in attempts(sender, hook)[-1]["errorMessage"])
    assert len(receiver.requests) == seen
    assert [e["type"] for e in sender.api.get(f"/events/sandboxes/{last}").json()] == [CREATED]

    sender.api.patch(hook, json={"signatureSecret": "a newer one"}).raise_for_status()
    sender.stop(signal.SIGKILL)
    sender.start(*OPEN)
    wait_until(lambda: attempts(sender, hook)[-1]["status"] == "success")
    paths, headers, bodies, statuses = zip(*receiver.requests, strict=True)
    assert len(set(paths)) == len(set(bodies)) == statuses.count(200) == 1
    assert len({each["e2b-delivery-id"] for each in headers}) == len(headers)
    assert headers[-1]["e2b-signature"] == signed("a newer one", bodies[0])


def test_a_disabled_webhook_gets_nothing(sender, receiver, hook):
    assert sender.api.patch(hook, json={"enabled": False}).json()["enabled"] is False
    sandbox = Sandbox.create(**sender.sdk)
    sender.api.patch(hook, json={"enabled": True}).raise_for_status()
    sandbox.kill()
    wait_until(lambda: attempts(sender, hook))
    assert [json.loads(body)["type"] for _, _, body, _ in receiver.requests] == [KILLED]


def test_a_webhook_is_its_teams_and_its_secret_is_nobodys(sender, hook):
    shown = sender.api.get(hook)
    assert set(shown.json()) == {"id", "teamId", "name", "createdAt", "enabled", "url", "events"}
    assert sender.api.get("/events/webhooks").json() == [shown.json()]
    for file in sender.data_dir.glob("keiki.db*"):
        assert SECRET.encode() not in file.read_bytes()
    with api_of(sender, new_key(sender, own_team=True)) as stranger:
        assert stranger.get("/events/webhooks").json() == []
        for method in "GET", "PATCH", "DELETE":
            refusal(stranger.request(method, hook), 404)
    assert sender.api.delete(hook).status_code == 200
    refusal(sender.api.get(hook), 404)


def test_a_target_must_be_open_to_the_server_and_the_key(server, sender, receiver):
    for host in "localhost", "127.0.0.1":
        body = webhook(receiver.url.replace("localhost", host))
        assert "--allow-private" in refusal(server.api.post("/events/webhooks", json=body), 403)
    with api_of(sender, new_key(sender, net_allow_max=("hooks.example",))) as scoped:
        assert "net_full_egress" in refusal(scoped.post("/events/webhooks", json=body), 403)
        reply = scoped.post("/events/webhooks", json=webhook(receiver.url))
        assert "net_allow_max" in refusal(reply, 403)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"url": "ftp://a.example/"}, "http://"),
        ({"url": "https://me:pw@a.example/"}, "password"),
        ({"url": "https://a.example:99999/"}, "Port"),
        ({"url": "https://a.example/\r\nX: y"}, "percent-encoded"),
        ({"events": ["born"]}, "events"),
        ({"signatureSecret": ""}, "signatureSecret"),
    ],
)
def test_a_bad_webhook_is_refused_with_its_cause(server, changes, cause):
    body = webhook(**{"url": "https://a.example/", **changes})
    assert cause in refusal(server.api.post("/events/webhooks", json=body), 400)
