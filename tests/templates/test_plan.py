"""Steps as actions, and the build's log. No sandbox."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keiki.core.templates import build_log, plan
from keiki.core.templates.records import Context, Step
from keiki.errors import InvalidError

ENV = {"A": "one", "E": ""}
PIECES = [
    "$A",
    "${A}",
    "$E",
    "$U",
    "${U:-$A}",
    "${E-x}",
    "${E:-${A}/b}",
    "${A:+y}",
    "${U+y}",
    "${E+y}",
    "${E:+y}",
    "x",
    "/",
    ":",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_variables_expand_as_in_a_shell(text):
    expected = subprocess.check_output(["/bin/sh", "-c", f'printf %s "{text}"'], env=ENV, text=True)
    assert plan.expand(text, ENV) == expected


@pytest.mark.parametrize("text", ["$(id)", "`id`", "5$", "${", "$1", "a\\b"])
def test_anything_else_stays_text(text):
    assert plan.expand(text, ENV) == text


def test_a_value_cannot_grow_without_bound():
    context = Context("user", env={"A": "x" * 1000})
    with pytest.raises(InvalidError, match="grows past"):
        plan.resolve(Step("ENV", ("A", "$A" * 100_000)), context)


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", "é".encode()])), st.integers(1, 5))
def test_the_log_has_the_same_lines_however_output_is_cut(pieces, size):
    data, log = b"".join(pieces), build_log.BuildLog()
    for start in range(0, len(data), size):
        log.output("stdout", data[start : start + size])
    log.end_command()
    assert [entry.message for entry in log.entries] == data.decode().split()


def test_a_flood_is_cut_off_but_its_end_is_reported():
    log = build_log.BuildLog()
    for _ in range(200):
        log.output("stdout", b"y\n" * 30_000)
    log.output("stderr", b"the cause")
    assert log.end_command().endswith("y\nthe cause")
    assert len(log.entries) < 60_000
    assert "left out" in log.entries[-1].message
