"""Properties of the codec, the framing and the output buffer."""

import json
import socket
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keiki.guest import codec
from keiki.guest.output import OutputBuffer
from keiki.guest.protocol import (
    HEADER,
    MAX_BODY,
    MAX_HEAD,
    RECORD,
    FrameParser,
    Outbox,
    ProtocolError,
    Refusal,
)

quick = settings(max_examples=60)
text = st.text(st.characters(max_codepoint=0xD7FF) | st.just("😀"), max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | text | st.floats(-1e300, 1e300),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
    max_leaves=10,
)
parts = st.binary(max_size=40)
frames = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**64 - 1), parts, parts))
cuts = st.lists(st.integers(0, 400))


def serialized(frames):
    return b"".join(HEADER.pack(k, n, len(h), len(b)) + h + b for k, n, h, b in frames)


def parsed(data, cuts):
    parser = FrameParser()
    pieces = (data[start:end] for start, end in pairwise([0, *sorted(cuts), None]))
    return [frame for piece in pieces for frame in parser.feed(piece)]


@quick
@given(values)
def test_the_codec_agrees_with_json(value):
    assert json.loads(codec.encode(value)) == value
    for escaped in (True, False):
        assert codec.decode(json.dumps(value, ensure_ascii=escaped).encode()) == value


def test_a_name_that_is_not_utf8_still_encodes():
    assert codec.encode(b"a\xff".decode(errors="surrogateescape")) == b'"a?"'


@quick
@given(frames, cuts)
def test_frames_may_be_cut_anywhere(frames, cuts):
    assert parsed(serialized(frames), cuts) == frames


@quick
@given(st.lists(st.sampled_from([0, 0, 0, 0, 0, 0, 0, 1, 255]), min_size=17).map(bytes), cuts)
def test_noise_gives_its_own_frames_or_a_protocol_error(noise, cuts):
    with suppress(ProtocolError):
        assert noise.startswith(serialized(parsed(noise, cuts)))


@pytest.mark.parametrize("sizes", [(MAX_HEAD + 1, 0), (0, MAX_BODY + 1), (2**32 - 1, 2**32 - 1)])
def test_a_huge_frame_is_refused_at_its_header(sizes):
    with pytest.raises(ProtocolError, match="too large"):
        parsed(HEADER.pack(1, 1, *sizes), [])


@quick
@given(st.lists(st.integers(0, 30_000), max_size=8), st.integers(500, 20_000))
def test_an_outbox_loses_nothing_to_a_full_socket(sizes, read_size):
    frames = [(1, n, b"head", (b"%d." % n * size)[:size]) for n, size in enumerate(sizes)]
    outbox, received, expected = Outbox(), bytearray(), serialized(frames)
    near, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        for frame in frames:
            outbox.put(*frame)
        assert outbox.size == len(expected)
        while len(received) < len(expected):
            outbox.flush(near)
            received += far.recv(read_size)
        assert outbox.flush(near)
    assert (received, outbox.size) == (expected, 0)


readers = st.sampled_from("abc")
steps = st.lists(
    st.tuples(st.just("write"), st.binary(min_size=1, max_size=20))
    | st.tuples(st.sampled_from(["join", "read", "read", "leave"]), readers),
    min_size=20,
    max_size=80,
)


@quick
@given(steps)
def test_a_reader_gets_exact_output_or_is_told_that_it_fell_behind(steps):
    window, lag, kept = 30, 70, 50
    buffer, written, offsets = OutputBuffer(window, lag, kept), b"", {}
    for step, argument in steps:
        if step == "write" and buffer.has_room:
            buffer.append(1, argument)
            written += RECORD.pack(1, len(argument)) + argument
        elif step == "join" and argument not in offsets:
            offsets[argument] = buffer.join(argument)
        elif step == "leave":
            buffer.leave(argument)
            offsets.pop(argument, None)
        elif step == "read" and argument in offsets:
            offset = offsets[argument]
            try:
                records = b"".join(buffer.read(argument))
            except Refusal:
                assert len(written) - offset > lag
                continue
            assert records == written[offset : offset + len(records)]
            assert records or offset == len(written)
            offsets[argument] += len(records)
            buffer.confirm(argument, offsets[argument])
        assert len(buffer) <= lag + window
