import fcntl
import json
import os
import pty
import random
import select
import signal
import struct
import subprocess
import termios

from tests.harness import wait_until
from tests.harness.server import KEIKI


def test_bytes_and_the_exit_code_pass_through(cli, sandbox):
    data = random.Random(1).randbytes(3_000_000)
    script = "cat; echo oops >&2; exit 7"
    done = cli("exec", sandbox.sandbox_id, "sh", "-c", script, input=data, status=7, raw=True)
    assert done.stdout == data and done.stderr == b"oops\n"


def test_words_after_the_command_are_its_own(cli, sandbox):
    words = ["--help", "--json", "-u", "--", "$HOME", "a b", "", "--version"]
    script = 'echo "$(whoami) $PWD $A"; printf "[%s]" "$@"'
    options = ("-u", "root", sandbox.sandbox_id, "--json", "-w", "/tmp", "-e", "A=[1]=2")
    assert json.loads(cli("exec", *options, "sh", "-c", script, "sh", *words)) == {
        "exitCode": 0,
        "stdout": "root /tmp [1]=2\n" + "".join(f"[{word}]" for word in words),
        "stderr": "",
    }


def test_keiki_s_own_failures_stand_out(cli, sandbox):
    assert "nosuch" in cli("exec", "nosuch", "true", status=125)
    assert "no-such-program" in cli("exec", sandbox.sandbox_id, "no-such-program", status=125)
    assert "timeout" in cli("exec", "--timeout", 1, sandbox.sandbox_id, "sleep", 60, status=124)


def start(sandbox, *command, **options):
    argv = [*KEIKI, "exec", "-n", sandbox.sandbox_id, *command]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, **options)


def test_a_signal_or_a_closed_pipe_ends_the_command(sandbox):
    with start(sandbox, "sh", "-c", "echo ready; exec sleep 600") as client:
        client.stdout.readline()
        client.terminate()
        assert client.wait() == 128 + signal.SIGTERM
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start(sandbox, "sh", "-c", "echo ready; exec sleep 600", **interruptible) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGINT)
        assert client.wait() == 128 + signal.SIGINT
    with start(sandbox, "yes", stderr=subprocess.PIPE) as client:
        client.stdout.readline()
        client.stdout.close()
        assert client.stderr.read() == b"" and client.wait() == 141
    wait_until(lambda: not sandbox.commands.list(), "the commands to end")


def test_shell_is_a_terminal_that_follows_the_window(sandbox):
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)
    seen = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text):
        while text not in seen:
            if not select.select([ours], [], [], 30)[0]:
                client.kill()
                raise AssertionError(f"waited for {text} after {bytes(seen)}")
            seen.extend(os.read(ours, 4096))
        seen.clear()

    resize(30, 100)
    argv = ["setsid", "--ctty", *KEIKI, "shell", sandbox.sandbox_id]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs) as client:
        os.write(ours, b"stty size\n")
        expect(b"30 100")
        resize(40, 120)
        os.write(
            ours, b"until stty size | grep 120; do sleep .02; done; echo $((6*7))x > f; cat f -\r"
        )
        expect(b"42x")
        os.write(ours, b"\x03")
        expect(b"$ ")
        os.write(ours, b"exit 3\r")
        assert client.wait() == 3
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)
