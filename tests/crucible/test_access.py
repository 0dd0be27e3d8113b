"""Keys, teams and policies, as crucible's clients meet them."""

import re
from contextlib import ExitStack

import pytest

from keiki.core import Policy
from keiki.core.access import Access
from keiki.core.ids import new_id
from tests.crucible.support import assert_refused, listed
from tests.harness.crucible import Crucible


@pytest.fixture
def access(server):
    with Access.open(server.data_dir) as access:
        yield access


@pytest.fixture
def client_of(server, access):
    with ExitStack() as stack:

        def client_of(team="default", **policy):
            _, key = access.create_key(team, policy=Policy(**policy) if policy else None)
            return stack.enter_context(Crucible(server.crucible_url, key))

        yield client_of


def every_route(crucible, box, snapshot):
    for path, methods in crucible.get("/openapi.json").json()["paths"].items():
        url = path.replace("{id}", snapshot if path.startswith("/snapshots") else box)
        for method in methods:
            yield method, re.sub(r"\{\w+\}", "x", url)


@pytest.mark.parametrize("key", [None, "e2b_" + "0" * 40])
def test_every_route_but_health_needs_a_key(server, crucible, box, snapshot, key):
    with Crucible(server.crucible_url, key) as stranger:
        for method, url in every_route(crucible, box, snapshot):
            if url != "/healthz":
                assert_refused(reply := stranger.request(method, url), 401)
                assert reply.headers["WWW-Authenticate"] == 'Bearer realm="crucible"'


def test_no_route_escapes_a_policy(crucible, client_of, box, snapshot):
    powerless = client_of(operations=["capture"])
    for method, url in every_route(crucible, box, snapshot):
        if url not in ("/healthz", "/whoami"):
            assert_refused(powerless.request(method, url), 403, "not permitted")
    assert powerless.get("/whoami").json() == {
        "scoped": True,
        "policy": {"operations": ["capture"]},
    }
    assert crucible.get("/whoami").json() == {"scoped": False}


def test_another_team_finds_nothing(crucible, access, client_of, box, snapshot):
    stranger = client_of(access.create_team(new_id()).name)
    crucible.exec(box, "echo", "private")
    for method, url in every_route(crucible, box, snapshot):
        if box in url or snapshot in url:
            reply = stranger.request(method, url, params={"path": "/"}, json={"cmd": ["true"]})
            if url.endswith(f"{box}/logs"):
                assert reply.json()["records"] == []
            else:
                assert_refused(reply, 404)
    assert (listed(stranger), stranger.get("/snapshots").json()) == (set(), {"snapshots": []})


def test_a_policys_ceilings(client_of, box, snapshot):
    scoped = client_of(max_fork=2, max_sandboxes=1, max_memory_mib=512, max_timeout_s=1)
    fork = f"/snapshots/{snapshot}/fork"
    assert_refused(scoped.post(fork, json={"count": 3}), 403, "fork of 3")
    assert_refused(scoped.post(fork, json={"count": 2}), 403, "limit of 1")
    assert_refused(scoped.post("/sandboxes", json={"memory_mib": 513}), 403, "513 MiB")
    assert scoped.exec(box, "sleep", "600").exit["timed_out"]


def test_the_default_size_shrinks_to_a_keys_ceiling(client_of):
    assert client_of(max_memory_mib=128).create()["memory_mib"] == 128


def test_too_many_requests(access, client_of):
    team = access.create_team(new_id()).name
    access.change_team(team, requests_per_second=1, request_burst=1)
    client = client_of(team)
    replies = (client.get("/whoami") for _ in range(100))
    refused = next(reply for reply in replies if reply.status_code != 200)
    assert_refused(refused, 429)
    assert (refused.headers["Retry-After"], refused.headers["RateLimit-Limit"]) == ("1", "1")
