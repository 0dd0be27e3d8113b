"""envd's processes."""

import base64
import hashlib
import random

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)

from tests.e2b.support import STREAM, call_stream, keyless, output, refusal, unframed
from tests.harness import wait_until

START = "process.Process/Start"
SERVE = "python3 -m http.server -b 127.0.0.1"


def shell(script, **fields):
    return {"process": {"cmd": "sh", "args": ["-c", script]}, **fields}


def listening(sandbox, port):
    return f":{port} " in output(sandbox, "ss -Hltn")


def test_users_folders_and_variables(sandbox):
    script = "echo $(id -un) $PWD $HOME $A"
    assert output(sandbox, script) == "user /home/user /home/user\n"
    assert (
        output(sandbox, script, user="root", cwd="/tmp", envs={"A": "é"}) == "root /tmp /root é\n"
    )
    assert output(sandbox, "sudo id -un") == "root\n"
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/missing"):
        sandbox.commands.run("true", cwd="/missing")


def test_exits_signals_and_listing(sandbox):
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("echo out; echo err >&2; exit 7")
    result = failed.value
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 7)
    assert result.error == "exit status 7"

    sleeper = sandbox.commands.run("sleep 600", background=True, envs={"A": "b"})
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (sleeper.pid, "sleep 600", {"A": "b"})
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert not sleeper.kill()
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999999)


def test_output_is_exact_bytes(sandbox, envd):
    data = random.Random(1).randbytes(3 << 20)
    sandbox.files.write("noise", data)
    events, trailer = call_stream(envd, START, shell("cat noise"))
    start, *pieces, end = (event["event"] for event in events)
    assert start["start"]["pid"] > 1
    assert b"".join(base64.b64decode(piece["data"]["stdout"]) for piece in pieces) == data
    assert end == {"end": {"exitCode": 0, "exited": True, "status": "exit status 0"}}
    assert trailer == {}


def test_stdin_arrives_whole_and_in_order(sandbox):
    data = random.Random(2).randbytes(4 << 20)
    command = sandbox.commands.run("sha256sum", background=True, stdin=True)
    command.send_stdin(data[: 3 << 20])
    rest = range(3 << 20, len(data), 1 << 16)
    sandbox.commands.stream_input(command.pid, (data[at : at + (1 << 16)] for at in rest))
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_a_command_outlives_its_stream_and_is_found_by_pid_or_tag(sandbox, envd):
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True)
    command.disconnect()
    again = sandbox.commands.connect(command.pid)
    again.send_stdin("it\n")
    assert again.wait().stdout == "got it\n"

    call_stream(envd, START, shell("exit 3", tag="job"))
    events, _ = call_stream(envd, "process.Process/Connect", {"process": {"tag": "job"}})
    assert events[-1]["event"]["end"]["exitCode"] == 3


def test_a_timeout_kills_the_group_but_a_normal_exit_spares_a_daemon(sandbox):
    sandbox.commands.run(f"nohup {SERVE} 8001 >/dev/null 2>&1 &", timeout=2)
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"{SERVE} 8000 & wait", timeout=2)
    wait_until(lambda: output(sandbox, "pgrep -fc 'http.server.*800[0]' || true") == "0\n")
    assert not listening(sandbox, 8000)
    wait_until(lambda: listening(sandbox, 8001))


def test_an_idle_stream_gets_keepalives_until_its_deadline(envd):
    headers = {"Keepalive-Ping-Interval": "1", "Connect-Timeout-Ms": "1500"}
    events, trailer = call_stream(
        envd, "filesystem.Filesystem/WatchDir", {"path": "/opt"}, headers=headers
    )
    assert events[:2] == [{"start": {}}, {"keepalive": {}}]
    assert trailer["error"]["code"] == "deadline_exceeded"


def test_a_terminal_takes_input_and_resizes(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 100" in b"".join(shown)


def test_a_kill_ends_streams_and_later_calls(sandbox, envd):
    command = sandbox.commands.run("sleep 600", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        command.wait()
    for path in ("/process.Process/List", f"/{START}", "/files"):
        assert "was not found" in refusal(envd.post(path), 502)


def test_malformed_calls_get_connect_errors(server, envd):
    for body in (b"", b"\0\0\0", b"\0\0\0\0\1{", b"\0\xff\xff\xff\xff", b"\0\0\0\0\2{}"):
        _, trailer = unframed(envd.post(f"/{START}", content=body, headers=STREAM).content)
        assert trailer["error"]["code"] == "invalid_argument"
    refusal(envd.post(f"/{START}", json={}), 415)
    reply = envd.post("/process.Process/SendSignal", json={"process": {}, "signal": 9})
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")
    reply = envd.post("/process.Process/List", headers={"Content-Type": "application/proto"})
    assert (reply.status_code, reply.json()["code"]) == (415, "unimplemented")
    with keyless(server) as client:
        assert "E2b-Sandbox-Id" in refusal(client.get("/envs"), 400)


def test_the_host_header_may_name_the_sandbox(server, sandbox, envd):
    headers = {"Host": sandbox.get_host(49983), "X-Access-Token": envd.headers["X-Access-Token"]}
    with keyless(server, headers) as client:
        assert client.get("/envs").json()["E2B_SANDBOX_ID"] == sandbox.sandbox_id
