"""Finding the server, completion, progress, and what the commands import."""

import os
import subprocess
import sys

from keiki.cli.shell.progress import Progress
from tests.harness import wait_until
from tests.harness.server import KEIKI

AS_ON_MACOS = """
import sys
from keiki.cli import main
sys.platform = "darwin"
try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def test_the_server_is_found_by_variables_or_by_its_folder(cli, server, sandbox, tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
    by_folder = bare | {"KEIKI_DATA_DIR": str(server.data_dir)}
    assert sandbox.sandbox_id in cli("ls", "--json", env=by_folder)
    assert sandbox.sandbox_id in cli("ls", env=os.environ | {"KEIKI_DATA_DIR": str(tmp_path)})
    assert "No server is ready" in cli("ls", "--data-dir", tmp_path, status=1)
    assert "keiki env" in cli("ls", env=os.environ | {"E2B_API_KEY": "wrong"}, status=1)


def test_the_commands_need_none_of_the_server_s_modules(sandbox):
    heavy = {"aiohttp", "e2b", "httpx", "keiki.cli.address", "keiki.core", "pydantic", "rich"}
    for words in (["exec", "-n", sandbox.sandbox_id, "true"], ["fork", sandbox.sandbox_id]):
        argv = [sys.executable, "-c", AS_ON_MACOS, *words]
        modules = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.split()
        assert "keiki.cli.shell.server" in modules and not heavy.intersection(modules)


def test_bash_completes_commands_and_ids(cli, sandbox, tmp_path):
    (tmp_path / "keiki").write_text(f'#!/bin/sh\nexec {" ".join(KEIKI)} "$@"\n')
    (tmp_path / "keiki").chmod(0o755)
    (tmp_path / "script").write_text(cli("completion", "bash"))
    press_tab = """
        PATH=$PWD:$PATH; source ./script
        tab() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE="$*"; COMP_POINT=${#COMP_LINE}
            _keiki; echo "${COMPREPLY[@]}"
        }
        tab keiki roll; tab keiki fork "$0"
    """
    argv = ["bash", "-c", press_tab, sandbox.sandbox_id[:8]]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["rollback", sandbox.sandbox_id], done.stderr


def test_long_work_shows_progress_and_clears_it(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Progress("Copying") as progress:
        progress.total = 4096
        progress.count(bytes(2048))
        wait_until(lambda: "Copying... 2 KiB of 4 KiB" in capsys.readouterr().err)
    assert capsys.readouterr().err.endswith(" \r")
