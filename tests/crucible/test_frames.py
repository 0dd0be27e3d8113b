"""The parser of exec's inbound frames."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keiki.api.crucible.frames import MAX_PAYLOAD, STDOUT, FrameParser, frame
from keiki.errors import InvalidError

payloads = st.binary(max_size=40) | st.sampled_from([b"x" * MAX_PAYLOAD, frame(STDOUT, b"inner")])
frame_lists = st.lists(st.tuples(st.integers(0, 255), payloads), max_size=8)


def parse(stream, cuts=()):
    """The frames found when `stream` arrives in pieces, and whether it was then refused."""
    parser, found = FrameParser(), []
    try:
        for start, end in pairwise([0, *sorted(cuts), len(stream)]):
            for each in parser.feed(stream[start:end]):
                found.append(each)
    except InvalidError:
        return found, True
    return found, False


def test_the_layout_is_crucibles():
    assert frame(STDOUT, b"hi\n") == bytes.fromhex("01 00 00 00 00 00 00 03 68 69 0a")
    assert parse(bytes.fromhex("04 ff ff ff 00 00 00 01 78")) == ([(4, b"x")], False)


@given(frame_lists, st.data())
def test_frames_survive_any_split(frames, data):
    stream = b"".join(frame(*each) for each in frames)
    cuts = data.draw(st.lists(st.integers(0, len(stream))))
    assert parse(stream, cuts) == (frames, False)


@given(frame_lists.filter(bool), st.data())
def test_a_cut_frame_is_never_delivered(frames, data):
    missing = data.draw(st.integers(1, len(frame(*frames[-1]))))
    assert parse(b"".join(frame(*each) for each in frames)[:-missing]) == (frames[:-1], False)


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 4, 255]), max_size=60).map(bytes))
def test_arbitrary_bytes_parse_alike_whole_and_one_by_one(stream):
    assert parse(stream) == parse(stream, range(len(stream)))


@pytest.mark.parametrize("size", [MAX_PAYLOAD + 1, 2**32 - 1])
def test_an_oversized_frame_is_refused_at_its_header(size):
    assert parse(frame(4, b"ok") + b"\x04\0\0\0" + size.to_bytes(4)) == ([(4, b"ok")], True)
