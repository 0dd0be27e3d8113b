"""Bodies are parsed exactly or refused with their cause."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from keiki.api.common import parse_json
from keiki.api.common.inputs import MAX_JSON_DEPTH
from keiki.errors import InvalidError


class Body(BaseModel):
    count: int = 1
    names: list[str] = []


BODY = TypeAdapter(Body)
ANYTHING = TypeAdapter(Any)

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.just("\\u0000[{" * 40)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=20,
)


@given(values, st.booleans())
def test_valid_json_comes_back_unchanged(value, ascii_only):
    assert parse_json(json.dumps(value, ensure_ascii=ascii_only).encode(), ANYTHING) == value


@given(st.binary() | st.text('[]{}",:\\u0d8 1e-Ncount').map(str.encode))
def test_any_bytes_give_a_value_or_a_sendable_error(data):
    try:
        assert isinstance(parse_json(data, BODY), Body)
    except InvalidError as error:
        assert b"request" in error.message.encode()


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf{}", b'{\r\n"other": 1}\r\n'])
def test_empty_bodies_a_bom_and_unknown_fields_are_fine(data):
    assert parse_json(data, BODY) == Body()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"{} {}", "trailing characters"),
        (b'{"count": NaN}', "not valid JSON"),
        (b'{"names": ["\xff"]}', "not UTF-8 at byte 12"),
        (b'{"names": ["\\ud800"]}', "lone surrogate"),
        (b'{"names": ["\\udc00"]}', "lone surrogate"),
        (b'{"names": ["\\ud800\\u0041"]}', "lone surrogate"),
        (b'{"names": ["a", "\\u0000"]}', "names.1 contains a NUL"),
        (b'{"\\u0000": 1}', "contains a NUL"),
        (b'{"count": "3"}', "count: Input should be a valid integer"),
        (b'{"count": true}', "count: Input should be a valid integer"),
        (b'{"count": ' + b"9" * 5000 + b"}", "out of range"),
        (b"[]", "should be an object"),
        (b"[" * 100_000, f"more than {MAX_JSON_DEPTH} levels"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_errors_name_their_cause(data, cause):
    with pytest.raises(InvalidError, match=cause):
        parse_json(data, BODY)


def test_nesting_is_limited_by_depth_and_not_by_count():
    def nested(depth):
        return b"[" * depth + b"]" * depth

    assert parse_json(b"[%b,%b]" % ((nested(MAX_JSON_DEPTH - 1),) * 2), ANYTHING)
    with pytest.raises(InvalidError, match="levels deep"):
        parse_json(nested(MAX_JSON_DEPTH + 1), ANYTHING)


def test_an_error_stays_short_however_much_is_wrong():
    with pytest.raises(InvalidError) as caught:
        parse_json(json.dumps({"names": [0] * 10_000}).encode(), BODY)
    assert len(caught.value.message) < 500
