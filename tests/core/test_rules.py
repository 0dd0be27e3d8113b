"""The parts of the core that are pure: states, IDs, limits, paging, policies and the rate limit."""

import base64
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keiki.core import (
    Lifecycle,
    Network,
    Policy,
    PortMapping,
    Principal,
    RateLimitedError,
    SandboxSpec,
    State,
    Team,
    limits,
)
from keiki.core.access import parse_policy
from keiki.core.gate import Bucket
from keiki.core.ids import new_id, same_secret
from keiki.core.paging import page_of
from keiki.core.samples import MAX_SAMPLES, Samples
from keiki.core.states import TRANSITIONS, Event
from keiki.engine.interface import Resources, Usage
from keiki.errors import ForbiddenError, InvalidError

TEAM = Team("id", "name", 0)


@given(st.lists(st.sampled_from(Event), max_size=60))
def test_any_history_of_events_keeps_the_invariants(events):
    state, killed = State.STARTING, False
    for event in events:
        after = TRANSITIONS.get((state, event), state)
        killed |= event is Event.KILL
        assert (after in (State.KILLING, State.ENDED)) == killed
        assert after is not State.STARTING or state is State.STARTING
        if after is State.PAUSED and state is not State.PAUSED:
            assert (state, event) in ((State.PAUSING, Event.DONE), (State.RESUMING, Event.FAILED))
        state = after


@pytest.mark.parametrize(
    ("state", "event"), [(State.RUNNING, Event.PAUSE), (State.PAUSED, Event.RESUME)]
)
def test_a_failed_transition_returns_to_where_it_began(state, event):
    assert TRANSITIONS[TRANSITIONS[state, event], Event.FAILED] is state


def test_ids_suit_both_dialects():
    for made in (new_id() for _ in range(1000)):
        assert re.fullmatch("[0-9a-v]{13}", made)
        assert len(base64.b32hexdecode(made.upper() + "===")) == 8


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_can_be_compared_with_a_secret(text):
    assert same_secret(text, "abc") == (text == "abc")


@given(
    st.lists(st.tuples(st.floats(0, 2e9), st.text("abc", min_size=1)), unique=True),
    st.integers(1, 7),
    st.booleans(),
)
def test_pages_give_every_item_once_while_read_ones_are_deleted(items, limit, newest_first):
    left, seen, token = set(items), [], None
    while True:
        page = page_of(left, lambda i: i, newest_first=newest_first, limit=limit, token=token)
        seen += page.items
        left -= set(page.items[::2])
        if not (token := page.next_token):
            break
    assert seen == sorted(items, reverse=newest_first)


@pytest.mark.parametrize("token", ["x", "é", "YWJj", "YSBi"])
def test_a_foreign_paging_token_is_refused(token):
    with pytest.raises(InvalidError, match="paging token"):
        page_of([], lambda i: i, newest_first=True, limit=1, token=token)


@given(st.lists(st.floats(0, 2), max_size=100), st.integers(1, 5), st.integers(1, 10))
def test_a_bucket_holds_its_rate_and_says_truly_when_to_retry(gaps, rate, burst):
    bucket, now = Bucket(), 1.0
    for passed, gap in enumerate(gaps, 1):
        now += gap
        try:
            bucket.take(now, rate, burst)
        except RateLimitedError as error:
            assert error.limit == burst
            assert 1 <= error.retry_after <= error.reset
            now += error.retry_after + 1e-6
            bucket.take(now, rate, burst)
        assert passed <= burst + (now - 1) * rate + 1e-6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": limits.MAX_TIMEOUT_SECONDS + 1}, "timeout"),
        ({"cpus": 33}, "CPUs"),
        ({"memory_mib": 1}, "memory"),
        ({"metadata": {"a": "x" * limits.MAX_METADATA_BYTES}}, "metadata takes"),
        ({"metadata": {"a": "\ud800"}}, "Unicode"),
        ({"publish": (PortMapping(0, 80),)}, "host_port"),
        ({"publish": (PortMapping(80, 80, "sctp"),)}, "protocol"),
        ({"publish": (PortMapping(80, 80, host_ip="localhost"),)}, "not an IP address"),
        ({"publish": (PortMapping(80, 80), PortMapping(80, 81))}, "twice"),
        ({"network": Network(allow_hosts=("*",))}, "not a host"),
        ({"network": Network(deny_cidrs=("1.2.3/8",))}, "CIDR"),
        ({"lifecycle": Lifecycle("pause", pause_memory=False, auto_resume=True)}, "auto-resume"),
    ],
)
def test_a_bad_spec_is_refused_by_name(fields, message):
    with pytest.raises(InvalidError, match=message):
        limits.checked_spec(SandboxSpec(**fields))


@pytest.mark.parametrize("env", [{"": "x"}, {"A=B": "x"}, {"A": "\0"}, {"A": "x" * 128 * 1024}])
def test_an_environment_that_no_command_could_start_with_is_refused(env):
    with pytest.raises(InvalidError, match="environment variable"):
        limits.check_env(env)


def test_host_patterns_are_made_canonical():
    spec = SandboxSpec(network=Network(allow_hosts=(" A.Example. ", "a.example", "*.B.example")))
    assert limits.checked_spec(spec).network.allow_hosts == ("a.example", "*.b.example")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_forks": 1}', "max_forks"),
        ('{"max_fork": -1}', "max_fork"),
        ('{"max_fork": true}', "max_fork"),
        ('{"operations": ["fly"]}', "operations.0"),
        ('{"net_allow_max": ["*"]}', "net_allow_max.0"),
        ("", "JSON"),
    ],
)
def test_a_bad_policy_names_its_field(text, message):
    with pytest.raises(InvalidError, match=message):
        parse_policy(text)


def test_a_policy_reports_every_violation_at_once():
    policy = Policy(allow_profiles=("other",), max_vcpus=1, max_memory_mib=128, net_allow_max=())
    network = Network(full_egress=True, allow_hosts=("a.example",))
    with pytest.raises(ForbiddenError, match=r"profile.*CPUs.*MiB.*net_full_egress.*a\.example"):
        Principal(TEAM, "key", policy).require_sandbox("base", Resources(2, 256, 1), network)


def test_a_policy_clamps_command_timeouts():
    caller = Principal(TEAM, "key", Policy(max_timeout_s=10))
    assert [caller.command_timeout(s) for s in (None, 0, 3, 99)] == [10, 10, 3, 10]
    assert Principal(TEAM, "key").command_timeout(None) is None


def test_only_the_latest_samples_are_kept():
    samples = Samples(cpus=1)
    for number in range(MAX_SAMPLES + 5):
        samples.add(Usage(number, number, 0, 0, 0))
    kept = samples.between(None, None)
    assert [sample.memory_bytes for sample in kept] == list(range(5, MAX_SAMPLES + 5))
    assert all(0 <= sample.cpu_percent <= 100 for sample in kept)
