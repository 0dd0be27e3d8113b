"""Steps as actions, and the build's log. No sandbox."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keiki.core.templates import build_log, plan, variables
from keiki.core.templates.records import Context, Recipe, Step
from keiki.errors import InvalidError

ENV = {"A": "one", "E": "", "V": "v3.12.1-a-b"}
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
    *(f"${{V{edit}}}" for edit in ("%.*", "%%.*", "#v", "#*.", "##*.", "%-?", "%z", "#")),
    *("${V/./_}", "${V//./$A}", "${V//-}", "${U%x}", "${A:?unset}", "${E?unset}"),
    "x",
    "/",
    ":",
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_variables_expand_as_in_a_shell(text):
    expected = subprocess.check_output(
        ["/bin/bash", "-c", f'printf %s "{text}"'], env=ENV, text=True
    )
    assert variables.expand(text, ENV) == expected


@pytest.mark.parametrize("text", ["$(id)", "`id`", "5$", "${", "$1", "a\\b"])
def test_anything_else_stays_text(text):
    assert variables.expand(text, ENV) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [("${E:?give E}", "E: give E"), ("${A%*a*}", "one '\\*' at most"), ("${A/o*/x}", "plain text")],
)
def test_what_cannot_be_expanded_says_why(text, cause):
    with pytest.raises(InvalidError, match=cause):
        variables.expand(text, ENV)


def test_args_above_from_name_the_image():
    steps = [("USER", "root"), ("ENV", "V", "3.12"), ("ENV", "T", "$V-slim"), ("ENV", "T", "")]
    recipe = Recipe("python:${T}", steps=tuple(Step(kind, tuple(rest)) for kind, *rest in steps))
    assert plan.checked_recipe(recipe).from_image == "python:3.12-slim"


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
