import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from keiki.errors import HostError
from keiki.images import Cache


def writing(text):
    def build(root):
        root.mkdir()
        (root / "file").write_text(text)
        return text

    return build


def test_an_entry_is_built_once_for_each_recipe(tmp_path):
    first = Cache(tmp_path).ensure("kind", 1, writing("one"))
    assert Cache(tmp_path).ensure("kind", 1, writing("again")) == first
    second = Cache(tmp_path).ensure("kind", 2, writing("two"))
    assert [(entry.root / "file").read_text() for entry in (first, second)] == ["one", "two"]


def test_a_second_builder_waits_and_takes_the_first_ones_result(tmp_path):
    building, waiting = threading.Event(), threading.Event()

    def slow(root):
        building.set()
        assert waiting.wait(60)
        return writing("first")(root)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(Cache(tmp_path).ensure, "kind", 1, slow)
        assert building.wait(60)
        second = Cache(tmp_path, lambda _: waiting.set()).ensure("kind", 1, writing("second"))
    assert second == first.result()
    assert second.label == "first"


def in_another_process(folder, recipe, ending):
    program = f"""
import os, pathlib, keiki.images
def build(root):
    root.mkdir()
    (root / "stale").touch()
    {ending}
print(keiki.images.Cache(pathlib.Path({str(folder)!r})).ensure("kind", {recipe}, build).root)
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_a_killed_build_leaves_nothing_for_the_next(tmp_path):
    assert in_another_process(tmp_path, 1, "os._exit(9)").returncode == 9
    entry = Cache(tmp_path).ensure("kind", 1, writing("whole"))
    assert os.listdir(entry.root) == ["file"]


def test_only_old_entries_that_nobody_holds_are_pruned(tmp_path):
    old, recent = (in_another_process(tmp_path, n, "return ''").stdout.strip() for n in (1, 2))
    held = Cache(tmp_path).ensure("kind", 3, writing("held")).root
    for root in (old, held):
        os.utime(os.path.dirname(root), (0, 0))
    Cache(tmp_path).ensure("kind", 4, writing("new"))
    assert [os.path.exists(root) for root in (old, recent, held)] == [False, True, True]


def test_an_unusable_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KEIKI_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(HostError, match=str(tmp_path / "file")):
        Cache().ensure("kind", 1, writing("one"))
