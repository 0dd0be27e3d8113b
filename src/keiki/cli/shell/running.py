"""`keiki exec` and `keiki shell`."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Annotated

from cyclopts import Parameter

from keiki.cli.shell.guest import Guest, Process
from keiki.cli.shell.options import AsJson, Cwd, DataDir, Flag, SandboxId, User, Variables, pairs
from keiki.cli.shell.server import RefusedError, find
from keiki.cli.shell.terminal import raw_mode, terminal_size
from keiki.cli.shell.text import print_json, printable
from keiki.errors import InvalidError, KeikiError

_TIMED_OUT = 124
_LOGIN_SHELL = ("/bin/sh", "-c", "command -v bash > /dev/null && exec bash -l; exec sh -l")
_TERMINAL_VARIABLES = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
_INPUT_BYTES = 1 << 20


def exec(
    sandbox: SandboxId,
    /,
    *command: Annotated[str, Parameter(help="The program and its arguments. No shell reads them.")],
    env: Variables = None,
    cwd: Cwd = None,
    user: User = None,
    timeout: Annotated[int | None, Parameter(help="Kill it after this many seconds.")] = None,
    no_stdin: Annotated[Flag, Parameter(alias="-n", help="Leave standard input unread.")] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> int:
    """Run a command in a sandbox, and exit as it does."""
    if not command:
        raise InvalidError("The command is missing.", hint=f"Try: keiki exec {sandbox} ls")
    if timeout is not None and timeout < 1:
        raise InvalidError("--timeout must be at least 1.")
    variables = pairs(env)
    guest = Guest(find(data_dir), sandbox, user)
    kept = {"stdout": bytearray(), "stderr": bytearray()} if as_json else None
    with guest.start(command, env=variables, cwd=cwd, stdin=not no_stdin, timeout=timeout) as child:
        if not no_stdin:
            _forward_input(child, close=True)
        try:
            code = _relay(child, kept)
        except RefusedError as error:
            if error.code != "deadline_exceeded":
                raise
            print(f"keiki: {printable(error.message)}", file=sys.stderr)
            code = _TIMED_OUT
    if kept is not None:
        texts = {channel: data.decode(errors="replace") for channel, data in kept.items()}
        print_json({"exitCode": code, **texts})
    return code


def shell(
    sandbox: SandboxId,
    /,
    *command: Annotated[str, Parameter(help="A program to run in place of a login shell.")],
    env: Variables = None,
    cwd: Cwd = None,
    user: User = None,
    data_dir: DataDir = None,
) -> int:
    """Open a terminal in a sandbox."""
    if not os.isatty(0):
        hint = f"To run a script from a pipe: keiki exec {sandbox} bash"
        raise InvalidError("Standard input is not a terminal.", hint=hint)
    variables = _TERMINAL_VARIABLES | pairs(env)
    argv: Sequence[str] = command or _LOGIN_SHELL
    guest = Guest(find(data_dir), sandbox, user)
    with ExitStack() as stack:
        started = guest.start(argv, env=variables, cwd=cwd, terminal=terminal_size())
        child = stack.enter_context(started)
        stack.enter_context(raw_mode())
        if sys.platform != "win32":
            signal.signal(signal.SIGWINCH, lambda *_: child.resize(*terminal_size()))
        _forward_input(child, close=False)
        return _relay(child, None)


def _relay(child: Process, kept: dict[str, bytearray] | None) -> int:
    _forward_signals(child)
    for channel, data in child.output():
        if kept is not None:
            kept[channel] += data
        else:
            stream = sys.stderr if channel == "stderr" else sys.stdout
            stream.buffer.write(data)
            stream.buffer.flush()
    return child.exit_code or 0


def _forward_signals(child: Process) -> None:
    """The first is passed on, SIGHUP as SIGTERM, and the next kills it."""
    asked = False

    def forward(number: int, _: object) -> None:
        nonlocal asked
        polite = "SIGINT" if number == signal.SIGINT else "SIGTERM"
        name, asked = "SIGKILL" if asked else polite, True
        child.signal(name)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)


def _forward_input(child: Process, *, close: bool) -> None:
    def forward() -> None:
        # A command may end, or close its input, without reading all of it.
        with suppress(KeikiError):
            with suppress(OSError):
                while data := os.read(0, _INPUT_BYTES):
                    child.write(data)
            if close:
                child.close_stdin()

    threading.Thread(target=forward, daemon=True).start()
