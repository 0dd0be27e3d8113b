import pytest
from e2b import Secret
from hypothesis import given
from hypothesis import strategies as st

from keiki.core.vault import Vault
from keiki.errors import HostError
from keiki.network.masking import Mask
from tests.e2b.support import refusal
from tests.harness.callers import api_of, new_key


def with_header(name, value):
    rules = {"web.test": [{"transform": {"headers": {name: value}}}]}
    return {"templateID": "base", "network": {"rules": rules}}


def test_a_secret_is_kept_and_never_shown(server, name):
    key = {"api_key": new_key(server, own_team=True)}
    made = Secret.create(name.upper(), "first-value", {"for": "ci"}, **key)
    assert (made.name, made.version, made.placeholder) == (name, 1, Secret.fill(name))
    assert not Secret.exists(name) and not Secret.exists(made.secret_id)
    updated = Secret.update(made.secret_id, "second-value", **key)
    assert (updated.version, updated.metadata) == (2, {"for": "ci"})
    assert Secret.get_info(name.upper(), include_placeholder=False, **key) == updated

    Secret.create("other", "third-value", **key)
    pages = Secret.list(limit=1, **key)
    assert [pages.next_items()[0].name for _ in range(2)] == ["other", name] and not pages.has_next
    with api_of(server, key["api_key"]) as api:
        assert name in refusal(api.post("/secrets", json={"name": name, "value": "x"}), 409)
        shown = api.get("/secrets").content
    stored = b"".join(file.read_bytes() for file in server.data_dir.glob("keiki.db*"))
    assert name.encode() in stored
    for value in b"first-value", b"second-value", b"third-value":
        assert value not in shown + stored + server.log.encode()

    assert Secret.destroy(name, **key) is True
    assert Secret.destroy(name, **key) is False


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "a.b"}, "letters"),
        ({"name": "SEC_a"}, "'sec_'"),
        ({"value": " \n"}, "1 to"),
        ({"value": "private" * 5000}, "1 to"),
        ({"value": "private\r\nX-Other: 1"}, "line break"),
        ({"value": ["private"]}, "value"),
        ({"metadata": {"a": "b" * 9000}}, "metadata"),
    ],
)
def test_a_bad_secret_is_refused_without_quoting_it(server, changes, cause):
    message = refusal(server.api.post("/secrets", json={"name": "a", "value": "b", **changes}), 400)
    assert cause in message and "private" not in message


def test_a_rule_needs_a_real_secret_and_a_key_that_may_use_it(server, sandbox, name):
    secret = Secret.create(name, "a-long-value", randomized_placeholder=True)
    for header, value, cause in (
        ("Authorization", Secret.fill("absent"), "${e2b.secrets.absent}"),
        ("Authorization", Secret.fill(name), "no secret"),
        ("Host", "neighbour.test", "Host"),
    ):
        assert cause in refusal(server.api.post("/sandboxes", json=with_header(header, value)), 400)

    body = with_header("Authorization", secret.placeholder)
    with api_of(server, new_key(server, own_team=True)) as stranger:
        assert "no secret" in refusal(stranger.post("/sandboxes", json=body), 400)
    with api_of(server, new_key(server, operations=["read", "create"])) as scoped:
        assert "placeholder" not in scoped.get(f"/secrets/{name}").json()
        assert "secret" in refusal(scoped.post("/sandboxes", json=body), 403)
        reply = scoped.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=body["network"])
        assert "secret" in refusal(reply, 403)
        refusal(scoped.post(f"/secrets/{name}", json={"value": "mine"}), 403)


def test_a_sealed_value_opens_with_its_own_key_and_owner_only(tmp_path):
    sealed = Vault(key := tmp_path / "key").seal("välue", "a")
    assert key.stat().st_mode & 0o777 == 0o600
    key.write_text(f"\ufeff{key.read_text().strip().upper()}\r\n")
    assert Vault(key).open(sealed, "a") == "välue"
    (other := Vault(tmp_path / "other")).seal("x", "a")
    for vault, owner in (Vault(key), "b"), (other, "a"):
        with pytest.raises(HostError, match="another key"):
            vault.open(sealed, owner)


VALUES = [b"sk-abcdefgh", b"0123456789012345"]


@given(st.lists(st.sampled_from([*VALUES, b"sk-abc", b"\n", b"x", b" 012"])), st.integers(1, 40))
def test_a_stream_is_masked_wherever_it_is_cut(parts, size):
    data, mask = b"|".join(parts), Mask(VALUES)
    pieces = [mask.feed(data[at : at + size]) for at in range(0, len(data), size)]
    masked = [b"*" * len(part) if part in VALUES else part for part in parts]
    assert b"".join(pieces) + mask.end() == b"|".join(masked)


def test_what_waits_in_a_stream_tells_nothing_of_the_value():
    right, wrong = (Mask(VALUES).feed(b"-" * 40 + guess) for guess in (b"sk-a", b"zzzz"))
    assert right == wrong
    assert Mask(VALUES).feed(b"data: sk-a\n\n") == b"data: sk-a\n\n"
