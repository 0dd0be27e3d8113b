"""What the first release stored opens in every later one, and a later format is refused by name.

The literals here are what that release wrote. Add to them, and never change them.
"""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from keiki.core.vault import Vault
from keiki.engine.container import checksums, linux, manifest
from keiki.engine.container.pool import Pool
from keiki.engine.container.survivors import Trace
from keiki.errors import HostError
from keiki.store import Database
from tests.durability import support
from tests.harness import Server

# The next release: another agent, which is a different file at the same path.
UPGRADED = """
import shutil, sys
from dataclasses import replace
from pathlib import Path
from keiki.cli import daemon, main

def prepare(*arguments, real=daemon.prepare_aloud, folder=Path(sys.argv.pop(1)), **options):
    images = real(*arguments, **options)
    shutil.copytree(images.runtime.root, folder, symlinks=True)
    with (folder / "ld.so").open("ab") as file:
        file.write(bytes(5000))
    return replace(images, runtime=replace(images.runtime, root=folder, digest="upgraded"))

daemon.prepare_aloud = prepare
main()
"""


def test_a_newer_format_is_refused_by_name(tmp_path):
    with pytest.raises(HostError, match="has format 2"):
        Trace.decode('{"format": 2, "all else": "differs"}')

    manifest.write(tmp_path, manifest.Manifest((), format=2))
    with pytest.raises(HostError, match="has format 2"):
        manifest.read(tmp_path)

    vault = Vault(tmp_path / "key")
    with pytest.raises(HostError, match="newer Keiki"):
        vault.open(vault.seal("value", "owner").replace("v1:", "v2:"), "owner")

    Database(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "keiki.db")) as database, database:
        database.execute("update alembic_version set version_num = '9999'")
    with pytest.raises(HostError, match="newer Keiki"):
        Database(tmp_path)


def test_the_sum_of_a_tree_never_changes(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "file").write_bytes(b"data" * 100_000)
    (folder / "link").symlink_to("file")
    folder.chmod(0o755)
    (folder / "file").chmod(0o644)
    assert checksums.of_tree(tmp_path) == "de0b7b4338cada87"


def test_a_root_is_checked_once_for_each_boot(tmp_path):
    (root := tmp_path / "f").mkdir()
    (root / "file").write_text("sound")
    checksums.seal_root(root)
    (root / "file").write_text("harmed")
    checksums.check_root(root, "files")
    root.with_suffix(".checked").write_text("an earlier boot")
    with pytest.raises(checksums.DamagedError):
        checksums.check_root(root, "files")


def test_a_folder_without_its_pool_is_refused_and_forgets_nothing(isolation):
    server = Server(isolation)
    (server.data_dir / "pool.xfs").unlink()
    done = server.cli("serve", "--port", 0, "--crucible-port", 0, check=False)
    assert (done.returncode, "pool.xfs is missing" in done.stderr) == (1, True), done.stderr
    with closing(sqlite3.connect(server.data_dir / "keiki.db")) as database:
        assert database.execute("select id from snapshots").fetchall() == [("base",)]
    assert not (server.data_dir / "pool.xfs").exists()


def test_a_pool_that_was_moved_off_reflinks_is_not_hidden_under_a_new_one(tmp_path):
    linux.mount("tmpfs", tmp_path, "tmpfs", 0, "size=1m")
    try:
        (pool := Pool(tmp_path)).layers.mkdir(parents=True)
        with pytest.raises(HostError, match="cannot take reflinks"):
            pool.open()
        assert os.listdir(tmp_path) == ["pool"]
    finally:
        linux.unmount(tmp_path)


@pytest.mark.heavy
def test_everything_goes_on_under_a_release_with_another_agent(start_server, tmp_path):
    client = support.Client(server := start_server("--on-stop", "keep"))
    running, secret = client.witness()
    (paused,) = client.fork(running)
    client.pause(paused)
    snapshot = client.snapshot(running)
    assert server.stop() == 0

    server._program = sys.executable, "-Pc", UPGRADED, tmp_path / "runtime"
    server.start("--on-stop", "kill")
    assert server.log.count("Building the base template") == 1
    client.resume(paused)
    for sandbox in running, paused, client.create(templateID=snapshot):
        (copy,) = client.fork(sandbox)
        client.pause(copy)
        client.resume(copy)
        assert client.ask(copy) == secret
    assert client.shell(client.create(), "echo new") == "new"
