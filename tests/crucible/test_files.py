"""Tar push and file read."""

import io
import random
import tarfile

import pytest

from tests.crucible.support import assert_refused, shell


def entry(name, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(data)


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, content in entries:
            archive.addfile(info, content)
    return buffer.getvalue()


def push(crucible, box, path, content):
    return crucible.post(f"/sandboxes/{box}/files", params={"path": path}, content=content)


def read(crucible, box, path, **query):
    return crucible.get(f"/sandboxes/{box}/files", params={"path": path, **query})


def test_push_makes_a_tree(crucible, box):
    folder = "/srv/a b&c%2F/é"
    archive = tar(
        entry("bin/run", b"#!/bin/sh\necho ran\n", mode=0o755, uid=1234),
        entry("/empty"),
        entry("link", type=tarfile.SYMTYPE, linkname="bin/run"),
    )
    assert push(crucible, box, folder, archive).json() == {"files": 2, "bytes": 19}
    assert shell(crucible, box, "./link; stat -c %u:%a bin/run", cwd=folder) == "ran\n0:755\n"
    assert read(crucible, box, f"{folder}/empty").content == b""
    push(crucible, box, folder, tar(entry("empty", b"full")))
    assert read(crucible, box, f"{folder}/empty").content == b"full"


def test_a_large_file_goes_in_chunked_and_comes_out_whole(crucible, box):
    data = random.Random(0).randbytes(12 << 20)
    archive = tar(entry("large", data))
    pieces = (archive[at : at + 100_001] for at in range(0, len(archive), 100_001))
    assert push(crucible, box, "/tmp", pieces).json() == {"files": 1, "bytes": len(data)}
    reply = read(crucible, box, "/tmp/large")
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert reply.content == data
    assert read(crucible, box, "/tmp/large", max_bytes=70_000).content == data[:70_000]


@pytest.mark.parametrize(
    "archive",
    [
        b"not a tar" * 100,
        tar(entry("outside", b"x" * 5000))[:2000],
        tar(entry("../outside", b"x")),
        tar(entry("outside", type=tarfile.SYMTYPE, linkname="/etc")),
        tar(entry("outside", type=tarfile.SYMTYPE, linkname="../..")),
    ],
    ids=["garbage", "cut short", "escaping name", "absolute link", "escaping link"],
)
def test_a_bad_tar_is_refused(crucible, box, archive):
    assert_refused(push(crucible, box, "/mnt/inside", archive), 400)
    assert shell(crucible, box, "find /mnt -name outside") == ""


def test_bad_paths(crucible, box):
    assert_refused(push(crucible, box, "", tar()), 400, "path")
    assert_refused(push(crucible, box, "/etc/passwd", tar(entry("a"))), 400, "/etc/passwd")
    assert_refused(read(crucible, box, ""), 400, "path")
    assert_refused(read(crucible, box, "etc/passwd"), 400, "absolute")
    assert_refused(read(crucible, box, "/etc\0"), 400, "NUL")
    assert_refused(read(crucible, box, "/etc"), 400, "/etc")
    assert_refused(read(crucible, box, "/etc/passwd", max_bytes="all"), 400, "max_bytes")
    assert_refused(read(crucible, box, "/nowhere"), 404, "/nowhere", code="file_not_found")
