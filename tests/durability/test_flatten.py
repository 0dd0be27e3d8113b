"""Merged layers, against what the kernel shows for the originals."""

import os
import random
import shutil
import stat
from contextlib import contextmanager, suppress

import pytest

from keiki.engine.container import flatten, linux

NAMES = "abc"


@contextmanager
def mounted(folder, lower, upper=None):
    options = f"redirect_dir=on,lowerdir={':'.join(map(str, lower))}"
    if upper:
        (work := upper.with_suffix(".work")).mkdir()
        options += f",upperdir={upper},workdir={work},volatile"
    (point := folder / "mounted").mkdir(exist_ok=True)
    linux.mount("overlay", point, "overlay", 0, options)
    try:
        yield point
    finally:
        linux.unmount(point)


def described(top):
    found = {}
    for name in os.listdir(top):
        path = top / name
        status = path.lstat()
        facts = status.st_mode, status.st_uid, status.st_mtime_ns
        if stat.S_ISDIR(status.st_mode):
            found[name] = facts, described(path)
        else:
            found[name] = facts, path.readlink() if path.is_symlink() else path.read_bytes()
    return found


def change(top, chance):
    def path():
        return top.joinpath(*chance.choices(NAMES, k=chance.randint(1, 3)))

    actions = [
        lambda: path().mkdir(parents=True),
        lambda: path().mkdir(parents=True),
        lambda: path().with_suffix(".f").write_bytes(chance.randbytes(8)),
        lambda: path().with_suffix(".f").unlink(),
        lambda: path().with_suffix(".f").rename(path()),
        lambda: path().with_suffix(".l").symlink_to("nowhere"),
        lambda: path().rename(path()),
        lambda: path().rename(path()),
        lambda: path().rename(path()),
        lambda: path().unlink(),
        lambda: shutil.rmtree(path()),
        lambda: os.chown(path(), chance.randrange(5), 0),
    ]
    for action in chance.choices(actions, k=40):
        with suppress(OSError):
            action()


@pytest.mark.parametrize("seed", range(16))
def test_a_merge_shows_what_its_layers_did(data_dir, seed):
    chance = random.Random(seed)
    (empty := data_dir / "empty").mkdir()
    original, short = [empty], [empty]
    for number in range(9):
        (upper := data_dir / f"layer{number}").mkdir()
        with mounted(data_dir, original, upper) as top:
            change(top, chance)
            expected = described(top)
        original.insert(0, upper)
        short.insert(0, upper)
        if len(short) > 3 and chance.random() < 0.5:
            count = chance.randrange(2, len(short))
            (merged := data_dir / f"merged{number}").mkdir()
            flatten.merge(short[:count], short[count:], merged)
            short[:count] = [merged]
        with mounted(data_dir, short) as top:
            assert described(top) == expected
