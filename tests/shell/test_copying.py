import io
import os
import random
import subprocess
import tarfile

import pytest

from keiki.cli.shell.archives import pack, unpack
from keiki.errors import InvalidError, KeikiError


def test_a_folder_goes_in_and_comes_back(cli, sandbox, tmp_path):
    source = tmp_path / "-my $project"
    (source / "deep/empty").mkdir(parents=True)
    (source / "deep/big").write_bytes(random.Random(1).randbytes(3_000_000))
    (source / os.fsdecode(b"odd \xff\n")).write_text("odd")
    (source / "run").touch(0o755)
    (source / "again").hardlink_to(source / "run")
    (source / "python").symlink_to("/usr/bin/python3")

    cli("cp", source, f"{sandbox.sandbox_id}:")
    assert sandbox.commands.run("stat -c '%U %a' ./-my*/run").stdout == "user 755\n"
    cli("cp", f"{sandbox.sandbox_id}:{source.name}", tmp_path / "back")
    subprocess.run(["diff", "-r", "--no-dereference", source, tmp_path / "back"], check=True)
    assert os.access(tmp_path / "back/run", os.X_OK)


def test_a_file_keeps_its_bytes_and_can_be_run(cli, sandbox, tmp_path):
    script = tmp_path / "a b#?.sh"
    script.write_bytes(b"#!/bin/sh\necho ran # \xff\n")
    script.chmod(0o755)
    cli("cp", script, f"{sandbox.sandbox_id}:bin/")
    assert sandbox.commands.run("bin/a*").stdout == "ran\n"
    (tmp_path / "out").mkdir()
    cli("cp", f"{sandbox.sandbox_id}:bin/{script.name}", tmp_path / "out")
    assert (tmp_path / "out" / script.name).read_bytes() == script.read_bytes()


def test_failures_name_their_cause(cli, sandbox, tmp_path):
    assert "No such file" in cli("cp", tmp_path / "no", f"{sandbox.sandbox_id}:", status=1)
    assert "nothing" in cli("cp", f"{sandbox.sandbox_id}:nothing", tmp_path, status=1)
    (tmp_path / "hostname").symlink_to("elsewhere")
    assert "is a link" in cli("cp", f"{sandbox.sandbox_id}:/etc/hostname", tmp_path, status=1)
    sandbox.commands.run("mkdir d; sudo install -m 600 /dev/null d/secret")
    assert "Permission denied" in cli("cp", f"{sandbox.sandbox_id}:d", tmp_path, status=1)
    (tmp_path / "big").write_bytes(bytes(30_000_000))
    assert "Permission denied" in cli("cp", tmp_path, f"{sandbox.sandbox_id}:/root", status=1)


def test_a_file_that_shrinks_is_not_padded(tmp_path):
    (tmp_path / "log").write_bytes(bytes(3_000_000))
    chunks = pack(tmp_path)
    next(chunks)
    (tmp_path / "log").write_bytes(b"")
    with pytest.raises(KeikiError, match="log shrank"):
        list(chunks)


FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    "members",
    [
        [("../victim", FILE, "")],
        [("{}/victim", FILE, "")],
        [("up", LINK, ".."), ("up/victim", FILE, "")],
        [("up", LINK, "{}"), ("up/victim", LINK, "x")],
        [("stolen", HARD, "../victim")],
        [("a", FILE, ""), ("a", LINK, "../victim"), ("stolen", HARD, "a")],
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, members):
    (tmp_path / "victim").write_text("safe")
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(tmp_path))
            member.type, member.linkname = kind, target.format(tmp_path)
            archive.addfile(member)
    with pytest.raises(InvalidError, match="leads out"):
        unpack(iter([content.getvalue()]), tmp_path / "into")
    assert (tmp_path / "victim").read_text() == "safe"
