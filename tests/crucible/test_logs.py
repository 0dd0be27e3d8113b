"""The durable log."""

import pytest

from tests.crucible.support import UNKNOWN_SANDBOX, assert_refused, shell
from tests.harness import wait_until


def read(crucible, sandbox_id, **query):
    return crucible.get(f"/sandboxes/{sandbox_id}/logs", params=query).raise_for_status().json()


def lines(crucible, sandbox_id, **query):
    records = read(crucible, sandbox_id, **query)["records"]
    return [(record["stream"], record["text"]) for record in records]


def service_text(crucible, sandbox_id):
    return "".join(text for _, text in lines(crucible, sandbox_id, source="service"))


def test_commands_are_logged_and_the_log_outlives_the_sandbox(crucible):
    sandbox_id = crucible.create()["id"]
    crucible.exec(sandbox_id, "echo", "héllo")
    first = [("event", "exec: echo 'héllo'"), ("stdout", "héllo\n"), ("event", "exit 0")]
    assert lines(crucible, sandbox_id, source="exec") == first
    cursor = read(crucible, sandbox_id)["next_offset"]
    assert read(crucible, sandbox_id, since=cursor) == {"records": [], "next_offset": cursor}

    crucible.exec(sandbox_id, "false")
    crucible.delete(f"/sandboxes/{sandbox_id}")
    second = [("event", "exec: false"), ("event", "exit 1")]
    assert lines(crucible, sandbox_id, source="exec", since=cursor) == second
    assert lines(crucible, sandbox_id, source="exec", since=0) == first + second


def test_without_a_cursor_only_the_tail_is_read(crucible, box):
    crucible.exec(box, "sh", "-c", r"seq 100000; printf '\377'")
    text = "".join(text for _, text in lines(crucible, box))
    assert text.endswith("100000\n\ufffdexit 0")
    assert len(text) <= 2 * 65536


def test_service_output_is_logged_however_the_service_began(crucible):
    script = "echo first; until [ -e /tmp/go ]; do sleep 0.05; done; echo second; sleep 600"
    spec = {"cmd": ["sh", "-c", script]}
    at_create, later = crucible.create(service=spec)["id"], crucible.create()["id"]
    crucible.put(f"/sandboxes/{later}/service", json=spec)
    crucible.post(f"/sandboxes/{later}/service/start")
    wait_until(lambda: service_text(crucible, at_create) == "first\n")
    wait_until(lambda: service_text(crucible, later) == "first\n")

    (fork,) = crucible.fork(crucible.snapshot(at_create)["id"])
    assert lines(crucible, fork["id"], source="exec") == []
    for sandbox_id in (at_create, fork["id"]):
        shell(crucible, sandbox_id, "touch /tmp/go")
    wait_until(lambda: service_text(crucible, at_create) == "first\nsecond\n")
    assert wait_until(lambda: service_text(crucible, fork["id"])) == "second\n"


def test_an_unknown_sandbox_has_no_records(crucible):
    assert read(crucible, UNKNOWN_SANDBOX) == {"records": [], "next_offset": 0}


@pytest.mark.parametrize(("name", "value"), [("since", -1), ("since", "x"), ("source", "kernel")])
def test_bad_queries(crucible, box, name, value):
    assert_refused(crucible.get(f"/sandboxes/{box}/logs", params={name: value}), 400, name)
