"""git takes every patch, forwards and backwards."""

import os
import random
import stat
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from keiki.core.branching import git_patch
from keiki.core.branching.line_matching import edits
from keiki.engine.trees import Version

LINES = st.lists(
    st.sampled_from([b"\n", b"}\n", b"a\r\n", b"\r", b"-- x\n", b"\\ y\n", b"\xff\n", b"end"])
    | st.integers(0, 60).map(lambda n: b"%d\n" % n),
    max_size=60,
)
FILES = st.tuples(
    st.sampled_from([stat.S_IFREG | 0o644, stat.S_IFREG | 0o755]),
    LINES.map(b"".join) | st.binary(max_size=200),
)
LINKS = st.tuples(st.just(stat.S_IFLNK | 0o777), st.sampled_from([b"a", b"/etc/passwd", b"x\ny"]))
NAMES = st.binary(min_size=1, max_size=6).map(lambda name: name.translate(None, b"/\0")) | (
    st.sampled_from([b"a b", b" ", b'"', b"a\\", b".git ", b"GIT~1", b"x\\.git", b".gitignore"])
)
SIDE = st.none() | FILES | LINKS


def version(side):
    return side and Version(side[0], (0, 0), len(side[1]), lambda: side[1])


def contents(folder):
    found = {}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if os.path.islink(path):
            found[name] = os.lstat(path).st_mode, os.readlink(path)
        else:
            with open(path, "rb") as file:
                found[name] = os.lstat(path).st_mode, file.read()
    return found


def check(folder, files):
    folder = os.fsencode(folder)
    old, new = ({name: pair[n] for name, pair in files.items() if pair[n]} for n in (0, 1))
    for name, (mode, content) in old.items():
        path = os.path.join(folder, name)
        if stat.S_ISLNK(mode):
            os.symlink(content, path)
        else:
            with open(path, "wb") as file:
                file.write(content)
            os.chmod(path, mode)
    patch = b"".join(git_patch.of_file(name, *map(version, pair)) for name, pair in files.items())
    assert bool(patch) == (old != new)
    for flags, expected in (([], new), (["--reverse"], old)) if patch else ():
        argv = ["git", "apply", "--whitespace=nowarn", *flags]
        done = subprocess.run(argv, input=patch, cwd=folder, capture_output=True, umask=0o022)
        assert done.returncode == 0, (done.stderr, patch)
        found = contents(folder)
        if flags:  # git forgets the mode of a file that it brings back.
            found, expected = ({n: each[1] for n, each in side.items()} for side in (found, old))
        assert found == expected, patch


@settings(max_examples=80)
@given(st.dictionaries(NAMES, st.tuples(SIDE, SIDE), max_size=6))
def test_git_applies_it(tmp_path_factory, files):
    usable = {
        name: pair
        for name, pair in files.items()
        if name not in (b"", b".", b"..") and not git_patch.is_refused(os.fsdecode(name))
    }
    check(tmp_path_factory.mktemp("patch"), usable)


def test_large_files_and_scattered_edits(tmp_path):
    chance, mode = random.Random(1), stat.S_IFREG | 0o644
    old = [b"%d\n" % n if n % 3 else b"}\n" for n in range(30_000)]
    new = [b"new\n" if n % 1000 == 7 else line for n, line in enumerate(old)]
    assert sum(edit.old_end - edit.old_start for edit in edits(old, new)) == 30
    repetitive = [b"".join(chance.choices([b"a\n", b"b\n"], k=50_000)) for _ in range(2)]
    pairs = {
        b"text": (b"".join(old), b"".join(new)),
        b"repetitive": repetitive,
        b"binary": (chance.randbytes(200_000), chance.randbytes(200_001)),
    }
    check(tmp_path, {name: [(mode, each) for each in pair] for name, pair in pairs.items()})


@given(LINES, LINES)
def test_edits_turn_the_old_lines_into_the_new(old, new):
    built, position = [], 0
    for edit in edits(old, new):
        assert edit.old_start >= position
        built += old[position : edit.old_start]
        assert len(built) == edit.new_start
        built += new[edit.new_start : edit.new_end]
        position = edit.old_end
    assert built + old[position:] == new
