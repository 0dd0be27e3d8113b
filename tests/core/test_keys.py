"""Keys and teams, changed through the commands while a gate has them cached."""

import json
import time

import pytest

from keiki.cli.access import keys, teams
from keiki.core import Operation, Policy, RateLimitedError, read_first_key
from keiki.core.access import Access
from keiki.core.gate import Gate
from keiki.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    NotFoundError,
    UnauthenticatedError,
)
from tests.harness import keiki


@pytest.fixture
def access(tmp_path):
    with Access.open(tmp_path) as access:
        access.ensure_first_key()
        yield access


@pytest.fixture
def gate(access, tmp_path):
    gate = Gate(access, no_auth=False)
    gate.authenticate(read_first_key(tmp_path))
    return gate


@pytest.fixture
def run(tmp_path, capsys):
    def run(app, *arguments):
        command, bound, _ = app.parse_args([*map(str, arguments), "--data-dir", str(tmp_path)])
        command(*bound.args, **bound.kwargs)
        return capsys.readouterr().out.strip()

    return run


def test_a_key_made_by_another_process_works_at_once_and_is_not_stored(gate, tmp_path):
    secret = keiki("keys", "create", "--data-dir", tmp_path).stdout.strip()
    assert gate.authenticate(secret).team.name == "default"
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.glob("*-wal"))


@pytest.mark.parametrize("secret", [None, "", "e2b_" + "0" * 40, "\ud800"])
def test_an_unknown_key_is_refused(gate, secret):
    with pytest.raises(UnauthenticatedError):
        gate.authenticate(secret)


def test_revoking_ends_a_key_and_its_tokens(gate, run):
    secret = run(keys, "create", "--name", "[bold]ci")
    key_id = gate.authenticate(secret).key_id
    run(keys, "revoke", key_id)
    with pytest.raises(UnauthenticatedError, match="revoked"):
        gate.authenticate(secret)
    with pytest.raises(UnauthenticatedError, match="revoked"):
        gate.holder(key_id)
    assert [k["status"] for k in json.loads(run(keys, "list", "--json"))] == ["active", "revoked"]
    assert "[bold]ci" in run(keys, "list")


def test_a_key_expires(gate, run, monkeypatch):
    secret = run(keys, "create", "--ttl", "1h30m")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 5300)
    gate.authenticate(secret)
    monkeypatch.setattr(time, "time", lambda: now + 5401)
    with pytest.raises(UnauthenticatedError, match="expired"):
        gate.authenticate(secret)


def test_the_first_key_is_private_stable_and_replaced_once_revoked(access, gate, run, tmp_path):
    first = read_first_key(tmp_path)
    assert (tmp_path / "api-key").stat().st_mode & 0o777 == 0o600
    access.ensure_first_key()
    assert read_first_key(tmp_path) == first
    run(keys, "revoke", gate.authenticate(first).key_id)
    access.ensure_first_key()
    assert read_first_key(tmp_path) != first
    gate.authenticate(read_first_key(tmp_path))


def test_deleting_the_first_keys_file_replaces_the_key(access, gate, tmp_path):
    first = read_first_key(tmp_path)
    (tmp_path / "api-key").unlink()
    access.ensure_first_key()
    with pytest.raises(UnauthenticatedError, match="revoked"):
        gate.authenticate(first)


def test_a_policy_file_may_have_a_bom_and_windows_line_ends(gate, run, tmp_path):
    path = tmp_path / "policy.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n"operations": ["read"],\r\n"net_allow_max": []}\r\n\r\n')
    caller = gate.authenticate(run(keys, "create", "--policy", path))
    assert caller.policy == Policy(operations=("read",), net_allow_max=())


def test_an_empty_policy_still_scopes_a_key(gate, run, tmp_path):
    (tmp_path / "policy.json").write_text("{}")
    secret = run(keys, "create", "--policy", tmp_path / "policy.json")
    assert gate.authenticate(secret).policy == Policy()


def test_blocking_and_banning(gate, run):
    run(teams, "create", "Red")
    secret = run(keys, "create", "--team", "red")
    run(teams, "block", "red", "--reason", "unpaid")
    gate.authenticate(secret).require(Operation.READ, Operation.DELETE)
    with pytest.raises(ForbiddenError, match=r"^team is blocked: unpaid$"):
        gate.authenticate(secret).require(Operation.FORK)
    run(teams, "unblock", "red")
    run(teams, "ban", "red")
    with pytest.raises(ForbiddenError, match=r"^team is banned$"):
        gate.authenticate(secret)
    assert "banned" in run(teams, "list")
    run(teams, "unban", "red")
    gate.authenticate(secret).require(Operation.FORK)


def test_the_rate_limit_is_per_team(gate, run, tmp_path):
    run(teams, "create", "red")
    secret = run(keys, "create", "--team", "red")
    run(teams, "limit", "red", "--requests-per-second", 1, "--request-burst", 3)
    with pytest.raises(RateLimitedError) as refusal:
        for _ in range(1000):
            gate.authenticate(secret)
    assert (refusal.value.limit, refusal.value.retry_after) == (3, 1)
    for _ in range(10_000):
        gate.authenticate(read_first_key(tmp_path))


def test_without_auth_a_stranger_acts_for_the_default_team_but_a_key_keeps_its_own(access, gate):
    access.create_team("red")
    open_gate = Gate(access, no_auth=True)
    assert open_gate.authenticate(None) == open_gate.authenticate("anything")
    assert open_gate.authenticate(None).team.name == "default"
    assert open_gate.authenticate(access.create_key("red")[1]).team.name == "red"
    with pytest.raises(UnauthenticatedError):
        gate.holder(open_gate.authenticate(None).key_id)


@pytest.mark.parametrize(
    ("app", "arguments", "error"),
    [
        (teams, ("create", "default"), ConflictError),
        (teams, ("create", "a/b"), InvalidError),
        (teams, ("ban", "nobody"), NotFoundError),
        (teams, ("limit", "default"), InvalidError),
        (teams, ("limit", "default", "--max-sandboxes=-1"), InvalidError),
        (teams, ("block", "default", "--reason", "a\nb"), InvalidError),
        (keys, ("create", "--ttl", "soon"), InvalidError),
        (keys, ("create", "--ttl", "0s"), InvalidError),
        (keys, ("create", "--policy", "/no/such/file"), InvalidError),
        (keys, ("revoke", "nothing"), NotFoundError),
    ],
)
def test_bad_arguments_change_nothing(access, run, app, arguments, error):
    before = access.load()
    with pytest.raises(error):
        run(app, *arguments)
    assert access.load() == before
