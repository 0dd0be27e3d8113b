"""Sandboxes outlive the daemon."""

import os
import signal
import socket

import pytest
from e2b import CommandExitException, Sandbox

from tests.durability import support
from tests.harness import wait_until

ECHO = "python3 -m http.server 8000 >/dev/null 2>&1 &"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        try:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.recv(12) == b"HTTP/1.0 200"
        except ConnectionError:
            return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_sandboxes_keep_everything_across_a_restart(keeper, client, number):
    port = free_port()
    published = keeper.crucible.create(publish=[{"host_port": port, "guest_port": 8000}])
    client.shell(published["id"].removeprefix("sbx_"), ECHO)
    wait_until(lambda: answers(port))
    source, secret = client.witness()
    (copy,) = client.fork(source)
    sandbox = Sandbox.create(timeout=1000, envs={"A": "b"}, metadata={"c": "d"}, **keeper.sdk)
    command = sandbox.commands.run("read x; echo got $x; exit 7", background=True, stdin=True)
    sandbox.set_timeout(2000)
    before = keeper.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()
    expiring = client.create(timeout=1)
    once = Sandbox.create(idempotency_key=f"job-{number}", **keeper.sdk).sandbox_id

    keeper.stop(number)
    keeper.start()

    assert keeper.api.get(f"/sandboxes/{sandbox.sandbox_id}").json() == before
    assert sandbox.commands.run("echo $A").stdout == "b\n"  # with the token that it had
    again = sandbox.commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "this\n")
    with pytest.raises(CommandExitException) as ended:
        again.wait()
    assert (ended.value.exit_code, ended.value.stdout) == (7, "got this\n")
    assert answers(port)
    assert Sandbox.create(idempotency_key=f"job-{number}", **keeper.sdk).sandbox_id == once
    wait_until(lambda: "its timeout ran out" in client.log(expiring))
    client.kill(source)
    client.pause(copy)
    client.resume(copy)
    assert [client.ask(each) for each in (copy, *client.fork(copy))] == [secret, secret]
    assert "Traceback" not in keeper.log


def test_a_sandbox_that_ended_meanwhile_is_reported_and_cleared(keeper, client):
    sandbox = client.create()
    wait_until(lambda: len(support.machines(keeper)) == 1)
    (agent,) = support.guests(keeper)
    keeper.stop(signal.SIGKILL)
    os.kill(agent, signal.SIGKILL)
    keeper.start()
    assert client.state(sandbox) is None
    assert "it ended while the server was down" in client.log(sandbox)
    wait_until(lambda: not support.machines(keeper))
