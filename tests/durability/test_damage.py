"""What is stored and then damaged, or moved to another CPU, is refused."""

import os
from dataclasses import replace

from keiki.engine.container import checksums, manifest
from tests.durability import support


def flip_a_bit(file, from_end=20):
    with file.open("r+b") as opened:
        opened.seek(os.lseek(opened.fileno(), 0, os.SEEK_END) - from_end)
        byte = opened.read(1)[0]
        opened.seek(-1, os.SEEK_CUR)
        opened.write(bytes([byte ^ 1]))


def own_layer(folder):
    return folder.parents[2] / "l" / manifest.read(folder).layers[0]


def ask_for_more(folder):
    described = manifest.read(folder)
    manifest.write(folder, replace(described, cpu=(*described.cpu, "avx9000")))


HARMS = {
    "memory does not match": lambda folder: flip_a_bit(folder / "pages"),
    "memory does not match ": lambda folder: os.truncate(folder / "pages", 1 << 20),
    "memory is missing": lambda folder: (folder / "pages").unlink(),
    "process images do not match": lambda folder: flip_a_bit(folder / "images/core-1.img"),
    "files do not match": lambda folder: flip_a_bit(own_layer(folder) / "f/tmp/kept"),
    "manifest is missing or does not match": lambda folder: flip_a_bit(folder / "manifest"),
    "this one lacks avx9000": ask_for_more,
}


def test_damage_is_named_and_harms_nothing_else(keeper, client):
    folders = support.pool(keeper) / "shared/checkpoints"
    (base,) = (folder for folder in folders.iterdir() if manifest.read(folder))
    sound, secret = client.witness()
    client.pause(sound)
    harmed = {}
    for cause, harm in HARMS.items():
        harmed[cause] = client.create()
        client.shell(harmed[cause], "seq 100 >/tmp/kept")
        before = set(folders.iterdir())
        client.pause(harmed[cause])
        harm(*set(folders.iterdir()) - before)
    flip_a_bit(base / "images/core-1.img")
    keeper.restart()

    for cause, sandbox in harmed.items():
        reply = keeper.api.post(f"/v2/sandboxes/{sandbox}/connect", json={})
        assert (reply.status_code, cause.strip() in reply.text) == (500, True), reply.text
        assert client.state(sandbox) == "paused"
    client.resume(sound)
    assert client.ask(sound) == secret
    assert client.shell(client.create(), "echo rebuilt") == "rebuilt"
    client.clear()
    keeper.restart()  # Only a start can tell which layers were the unreadable manifest's.
    assert len(os.listdir(support.pool(keeper) / "l")) < 5


def test_a_sum_is_the_same_wherever_the_holes_are(tmp_path):
    sums = []
    for name, holes in ("sparse", True), ("full", False):
        (tmp_path / name).mkdir()
        with (tmp_path / name / "file").open("wb") as file:
            file.seek(3 << 20) if holes else file.write(bytes(3 << 20))
            file.write(b"data")
        sums.append(checksums.of_tree(tmp_path / name))
    os.truncate(tmp_path / "full/file", 1 << 40)
    assert sums[0] == sums[1] != checksums.of_tree(tmp_path / "full")
