"""Connect's framing, gunzip and URL signatures, without a server."""

import asyncio
import gzip

import pytest
from e2b.sandbox.signature import get_signature
from hypothesis import given
from hypothesis import strategies as st

from keiki.api.common.body import inflated
from keiki.api.e2b.envd.framing import END_OF_STREAM, frame, read_frames
from keiki.api.e2b.envd.signatures import Grant
from keiki.errors import InvalidError

payload_lists = st.lists(st.binary(max_size=40), max_size=6)


def parse(data, *, piece=1 << 20, limit=64, finished=True):
    async def run():
        reader = asyncio.StreamReader()

        async def feed():
            for start in range(0, len(data), piece):
                reader.feed_data(data[start : start + piece])
                await asyncio.sleep(0)
            if finished:
                reader.feed_eof()

        feeding = asyncio.create_task(feed())
        try:
            return [payload async for payload in read_frames(reader, limit)]
        finally:
            await feeding

    return asyncio.run(run())


@given(payload_lists, st.integers(1, 50))
def test_frames_survive_any_split(payloads, piece):
    assert parse(b"".join(map(frame, payloads)), piece=piece) == payloads


@given(payload_lists, st.binary(max_size=40), st.data())
def test_a_cut_frame_is_an_error(payloads, last, data):
    cut = frame(last)[: data.draw(st.integers(1, len(last) + 4))]
    with pytest.raises(InvalidError, match="ended inside"):
        parse(b"".join(map(frame, payloads)) + cut)


@given(st.binary(max_size=30))
def test_noise_is_read_exactly_or_refused(noise):
    try:
        payloads = parse(noise)
    except InvalidError:
        return
    assert b"".join(map(frame, payloads)) == noise


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(InvalidError, match="limit is 64"):
        parse(b"\0\xff\xff\xff\xff", finished=False)


@pytest.mark.parametrize("flags", [1, END_OF_STREAM])
def test_only_plain_messages_are_accepted(flags):
    with pytest.raises(InvalidError, match="flags"):
        parse(frame(b"{}", flags))


@given(
    st.text(),
    st.sampled_from(["read", "write"]),
    st.none() | st.text(),
    st.text(min_size=1),
    st.none() | st.integers(-1000, 10**6),
)
def test_signatures_match_the_sdk_and_bind_the_token(path, operation, user, token, lifetime):
    theirs = get_signature(path, operation, user, token, lifetime)
    grant = Grant(path, operation, user or "", theirs["expiration"])
    assert grant.signed_by(token, theirs["signature"])
    assert not grant.signed_by(token + "x", theirs["signature"])
    assert not grant.signed_by(token, "é" + theirs["signature"])


def gunzip(data, piece):
    async def run():
        async def chunks():
            for start in range(0, len(data), piece):
                yield data[start : start + piece]

        return [part async for part in inflated(chunks())]

    return asyncio.run(run())


@given(st.lists(st.binary(max_size=200), min_size=1, max_size=3), st.integers(1, 100), st.data())
def test_gunzip_takes_whole_members_and_refuses_a_cut_one(members, piece, data):
    packed = [gzip.compress(member) for member in members]
    assert b"".join(gunzip(b"".join(packed), piece)) == b"".join(members)
    packed[-1] = packed[-1][: data.draw(st.integers(1, len(packed[-1]) - 1))]
    with pytest.raises(InvalidError, match="gzip"):
        gunzip(b"".join(packed), piece)


@pytest.mark.parametrize("size", [8 << 20, (8 << 20) + 1])
def test_gunzip_yields_bounded_pieces(size):
    pieces = gunzip(gzip.compress(bytes(size)), 1 << 20)
    assert sum(map(len, pieces)) == size
    assert max(map(len, pieces)) <= 256 << 10
