import re
import signal

import pytest
from e2b import Sandbox

from tests.harness import wait_until


@pytest.fixture
def busy(start_server):
    """A server whose `base` has spares parked."""
    server = start_server("--spares=2")
    for _ in range(2):
        Sandbox.create(**server.sdk).kill()
    return server


def taken(server):
    return float(
        re.search(r"^keiki_spares_taken_total (\S+)", server.crucible.get("/metrics").text, re.M)[1]
    )


def create_from_spare(server, **options):
    def attempt():
        before = taken(server)
        sandbox = Sandbox.create(**server.sdk, **options)
        return sandbox if taken(server) > before else None

    return wait_until(attempt, "a create that takes a spare")


def test_a_spare_becomes_a_sandbox_like_any_other(busy):
    first, second = create_from_spare(busy, envs={"WHO": "first"}), create_from_spare(busy)
    report = "echo $WHO; hostname; ip -4 -o address show scope global | wc -l"
    assert first.commands.run(report).stdout.split() == ["first", first.sandbox_id, "1"]
    assert second.commands.run(report).stdout.split() == [second.sandbox_id, "1"]
    first.files.write("note", "kept")
    assert first.fork()[0].files.read("note") == "kept"
    assert not second.files.exists("note")


def test_spares_do_not_outlive_a_daemon_that_is_killed(busy):
    sandbox = create_from_spare(busy)
    busy.stop(signal.SIGKILL)
    busy.start()
    assert sandbox.commands.run("echo adopted").stdout == "adopted\n"
    assert busy.stop() == 0
