"""Teams, scoped keys and rate limits, as E2B's clients meet them."""

import json
import re
from contextlib import contextmanager

import pytest
from e2b import RateLimitException, Sandbox

from keiki.core import Policy
from keiki.core.access import Access
from tests.e2b.support import address, keyless, refusal

OPENED_BY_A_TOKEN = (
    *("/files", "/filesystem.", "/process.", "/envs", "/health", "/metrics"),
    *("/volumecontent/", "/template-files/"),
)


@pytest.fixture
def access(server):
    with Access.open(server.data_dir) as access:
        yield access


@pytest.fixture
def team(access, request):
    return access.create_team(request.node.name.replace("_", "-")[5:35].strip("-")).name


@contextmanager
def client_of(server, access, team, policy=None):
    _, key = access.create_key(team, policy=policy)
    with keyless(server, {"X-API-Key": key}) as client:
        yield client


def create(client):
    reply = client.post("/v2/sandboxes", json={"templateID": "base"})
    assert reply.status_code == 201, reply.text
    return reply.json()


def test_another_team_finds_nothing_on_any_route(server, access, team, sandbox):
    snapshot = sandbox.create_snapshot(name="private").snapshot_id
    paths = server.api.get("/openapi.json").json()["paths"]
    fields = {"timeout": 0, "pausedRetentionSeconds": None, "snapshotID": snapshot}
    body = json.dumps(fields | {"tasks": [{"cmd": "true"}]})
    with client_of(server, access, team) as stranger:
        for path in (path for path in paths if "{sandboxID}" in path):
            for method in paths[path]:
                url = path.replace("{sandboxID}", sandbox.sandbox_id)
                reply = stranger.request(method, url, content=body)
                if path.startswith("/events/"):  # There the ID filters the team's own events.
                    assert reply.json() == []
                else:
                    refusal(reply, 404)
        for listing in ("/sandboxes", "/v2/sandboxes", "/snapshots"):
            assert stranger.get(listing).json() == []
        refusal(stranger.post("/v2/sandboxes", json={"templateID": snapshot}), 404)
        refusal(stranger.delete("/templates/" + snapshot.replace("/", "%2F")), 404)
    assert sandbox.is_running()
    assert Sandbox.delete_snapshot(snapshot)


def test_no_platform_route_escapes_a_policy(server, access, sandbox):
    paths = server.api.get("/openapi.json").json()["paths"]
    with client_of(server, access, "default", Policy(operations=("capture",))) as powerless:
        for path in (path for path in paths if not path.startswith(OPENED_BY_A_TOKEN)):
            for method in paths[path]:
                url = re.sub(r"\{\w+\}", sandbox.sandbox_id, path)
                assert "not permitted" in refusal(powerless.request(method, url), 403)


def test_ceilings_bind_a_create_from_a_snapshot_but_not_a_fork(server, access, sandbox):
    snapshot = sandbox.create_snapshot().snapshot_id
    with client_of(server, access, "default", Policy(max_memory_mib=128)) as small:
        reply = small.post("/v2/sandboxes", json={"templateID": snapshot})
        assert "128 MiB" in refusal(reply, 403)
        assert "sandbox" in small.post(f"/sandboxes/{sandbox.sandbox_id}/fork").json()[0]
    assert Sandbox.delete_snapshot(snapshot)


def test_a_blocked_or_banned_team_gets_403(server, access, team):
    with client_of(server, access, team) as client:
        sandbox = create(client)
        path = f"/sandboxes/{sandbox['sandboxID']}"
        access.change_team(team, banned=True)
        assert refusal(client.post(f"{path}/fork"), 403) == "team is banned"
        refusal(client.get("/envs", headers=address(sandbox)), 403)
        access.change_team(team, banned=False, blocked=True, reason="unpaid")
        assert refusal(client.post(f"{path}/fork"), 403) == "team is blocked: unpaid"
        refusal(client.get("/envs", headers=address(sandbox)), 403)
        assert client.delete(path).status_code == 204


def test_a_scoped_key_gains_nothing_through_the_token(server, access, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    with client_of(server, access, "default", Policy(operations=("read",))) as reader:
        headers = address(reader.get(path).json())
        refusal(reader.post(f"{path}/fork"), 403)
        refusal(reader.delete(path), 403)
        refusal(reader.get("/files?path=/etc/passwd", headers=headers), 403)
        reply = reader.post("/process.Process/List", headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (403, "permission_denied")


def test_too_many_requests_get_429_with_the_rate_headers(server, access, team):
    access.change_team(team, requests_per_second=1, request_burst=3)
    with client_of(server, access, team) as client:
        replies = (client.post("/sandboxes/abc/fork") for _ in range(100))
        reply = next(reply for reply in replies if reply.status_code != 404)
    assert refusal(reply, 429) == "Rate limit exceeded"
    assert (reply.headers["RateLimit-Limit"], reply.headers["RateLimit-Remaining"]) == ("3", "0")
    assert 1 <= int(reply.headers["Retry-After"]) <= int(reply.headers["RateLimit-Reset"])


def test_a_teams_limit_fails_only_the_copies_past_it(server, access, team):
    access.change_team(team, max_sandboxes=2)
    with client_of(server, access, team) as client:
        source = Sandbox.create(api_key=client.headers["X-API-Key"])
    copy, failure = source.fork(count=2)
    assert isinstance(failure, RateLimitException)
    assert copy.kill()
    assert source.kill()
