"""The supervised service."""

import base64

import pytest

from tests.crucible.support import assert_refused, shell
from tests.harness import wait_until


class Service:
    def __init__(self, crucible, sandbox):
        self.crucible, self.sandbox_id = crucible, sandbox["id"]
        self.path = f"/sandboxes/{self.sandbox_id}/service"

    def call(self, method, suffix="", **options):
        reply = self.crucible.request(method, self.path + suffix, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def wait_for(self, state):
        return wait_until(lambda: (now := self.call("GET"))["state"] == state and now, state)

    def output(self):
        records = self.call("GET", "/logs")["records"]
        return b"".join(base64.b64decode(record["data"]) for record in records)


@pytest.fixture
def service(crucible):
    return Service(crucible, crucible.create())


def test_without_a_spec(crucible, service):
    assert service.call("GET") == {"state": "idle"}
    for method, action in [("POST", "start"), ("POST", "restart"), ("GET", "logs")]:
        assert_refused(crucible.request(method, f"{service.path}/{action}"), 409)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cmd": [""]}, "cmd"),
        ({"user": "a:b:c"}, "user"),
        ({"stop_signal": "SIGNOPE"}, "SIGNOPE"),
        ({"stop_grace_s": -1}, "stop_grace_s"),
        ({"log_buffer_bytes": (16 << 20) + 1}, "log_buffer_bytes"),
        ({"restart": {"policy": "often"}}, "restart.policy"),
        ({"restart": {"policy": "always", "max_retries": 1}}, "max_retries"),
    ],
)
def test_bad_specs(crucible, box, fields, cause):
    reply = crucible.put(f"/sandboxes/{box}/service", json={"cmd": ["true"]} | fields)
    assert_refused(reply, 400, cause)


def test_start_restart_and_stop(service):
    status = service.call("PUT", json={"cmd": ["sleep", "600"], "restart": {}})
    assert status["state"] == "stopped"
    assert status["spec"] == {
        "cmd": ["sleep", "600"],
        "stop_signal": "SIGTERM",
        "stop_grace_s": 10,
        "log_buffer_bytes": 2 << 20,
        "restart": {"policy": "never"},
    }
    pid = service.call("POST", "/start")["pid"]
    assert service.call("POST", "/start")["pid"] == pid
    service.call("POST", "/restart")
    wait_until(lambda: service.call("GET").get("pid") not in (None, pid))
    service.call("POST", "/stop")
    status = service.wait_for("stopped")
    assert (status["last_exit"]["exit_code"], status["last_exit"]["signal"]) == (143, "SIGTERM")
    assert status["last_exit_requested"]
    assert service.call("POST", "/stop")["state"] == "stopped"


def test_a_stop_that_is_ignored_ends_in_sigkill(service):
    script = "trap '' TERM; echo ready; sleep 600"
    service.call("PUT", json={"cmd": ["sh", "-c", script], "stop_grace_s": 600})
    service.call("POST", "/start")
    wait_until(service.output)
    assert service.call("POST", "/stop", json={"grace_s": 1})["state"] == "stopping"
    assert service.wait_for("stopped")["last_exit"]["exit_code"] == 137


def test_retries_run_out(service):
    restart = {"policy": "on-failure", "max_retries": 2}
    service.call("PUT", json={"cmd": ["sh", "-c", "echo try; exit 3"], "restart": restart})
    service.call("POST", "/start")
    status = service.wait_for("failed")
    assert (status["restarts"], status["last_exit"]["exit_code"]) == (2, 3)
    assert service.output() == b"try\n" * 3
    next_seq = service.call("GET", "/logs")["next_seq"]
    assert service.call("GET", "/logs", params={"from_seq": next_seq})["records"] == []


def test_a_service_at_create_gets_the_env_and_exec_does_not(crucible):
    script = 'echo "$A $B $(id -un) $PWD"'
    spec = {"cmd": ["sh", "-c", script], "env": {"A": "a", "B": "b"}, "user": "user", "cwd": "/tmp"}
    service = Service(crucible, crucible.create(service=spec, env={"B": "over"}))
    assert wait_until(service.output) == b"a over user /tmp\n"
    assert shell(crucible, service.sandbox_id, 'echo "$A$B"') == "\n"


def test_a_fork_goes_on_supervising(crucible):
    spec = {"cmd": ["sh", "-c", "echo up; exec sleep 600"], "restart": {"policy": "always"}}
    source = Service(crucible, crucible.create(service=spec))
    wait_until(source.output)
    pid = source.call("GET")["pid"]
    fork = Service(crucible, *crucible.fork(crucible.snapshot(source.sandbox_id)["id"]))
    assert fork.call("GET")["pid"] == pid

    shell(crucible, fork.sandbox_id, f"kill {pid}")
    wait_until(lambda: fork.output() == b"up\nup\n")
    assert fork.call("GET")["restarts"] == 1
    assert (source.call("GET")["pid"], source.output()) == (pid, b"up\n")
