"""`keiki serve` and `keiki env`."""

import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from e2b import Sandbox

from keiki.cli import serve
from keiki.errors import HostError
from tests.harness import keiki


def refusal(*arguments):
    done = keiki(*arguments, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr
    return done.stderr


def test_env_is_all_that_a_client_needs(server):
    client = "from e2b import Sandbox; print(Sandbox.create().commands.run('id -un').stdout)"
    script = 'eval "$1"; "$2" -c "$3"; echo $CRUCIBLE_ADDR $CRUCIBLE_TOKEN'
    argv = ["/bin/sh", "-ec", script, "-", server.cli("env").stdout, sys.executable, client]
    user, address, token = subprocess.check_output(argv, env={}, text=True).split()
    assert user == "user"
    reply = httpx.get(f"{address}/sandboxes", headers={"Authorization": f"Bearer {token}"})
    assert reply.status_code == 200


def test_only_root_can_read_the_data_folder(server):
    assert server.data_dir.stat().st_mode & 0o077 == 0


def test_a_second_server_is_refused_the_folder_and_harms_nothing(server, sandbox):
    assert str(server.data_dir) in refusal(
        "serve", "--data-dir", server.data_dir, "--port=0", "--crucible-port=0"
    )
    assert server.url in server.cli("env").stdout
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_stops_on_signals_and_keeps_its_key(start_server):
    server = start_server()
    key = server.key
    Sandbox.create(**server.sdk).commands.run("sleep 1000", background=True)
    assert server.stop(signal.SIGINT) == 0
    assert "Traceback" not in server.log
    assert "No server" in refusal("env", "--data-dir", server.data_dir)

    server.start().stop(signal.SIGKILL)
    assert "No server" in refusal("env", "--data-dir", server.data_dir)

    assert server.start().key == key
    assert Sandbox.create(**server.sdk).commands.run("echo back").stdout == "back\n"


def test_env_without_a_server_says_how_to_start_one(tmp_path):
    assert "keiki serve" in refusal("env", "--data-dir", tmp_path / "absent")


def test_a_busy_port_is_named_before_anything_is_made(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        message = refusal(
            "serve", "--data-dir", tmp_path / "data", "--port=0", "--crucible-port", port
        )
    assert f"Port {port} " in message
    assert "--crucible-port" in message
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-auth", "--host", "0.0.0.0"], "--no-auth would let anyone"),
        (["--host", "a..b"], "is not an address"),
        (["--port", "65536"], "65535"),
        (["--max-sandboxes", "0"], ">= 1"),
        (["--data-dir", "/dev/null/data"], "Cannot make the data folder"),
    ],
)
def test_bad_flags_name_the_cause(flags, cause):
    done = keiki("serve", *flags, check=False)
    assert done.returncode != 0
    assert cause in done.stderr


def test_without_root_it_says_so():
    os.seteuid(65534)
    try:
        with pytest.raises(HostError, match="needs root"):
            serve.serve()
    finally:
        os.seteuid(0)
