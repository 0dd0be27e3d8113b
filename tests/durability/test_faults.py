"""Kills the daemon, a zygote or a restore in the middle of each operation.

Whatever was acknowledged is intact, the source runs on with its sockets, a fork of all or nothing
is one or the other, and nothing is left over. CI tries steps chosen by a seed; `heavy` tries all.
"""

import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.durability import faulty, support
from tests.harness import wait_until

SEED = int(os.environ.get("FAULT_SEED", "1"))


class Trials:
    """Each operation is a method that prepares, calls `attempt` once, and checks the outcome."""

    def __init__(self, server, plan):
        self.server, self.plan, self.client = server, plan, support.Client(server)
        self.source, self.secret = self.client.witness()
        self.template = self.client.snapshot(self.source)
        (self.machine,) = support.machines(server)
        self.fault, self.steps = (), 0

    def run(self, operation, *fault):
        """Returns how many steps the operation took."""
        self.fault = fault
        getattr(self, operation)()
        client = self.client
        assert client.state(self.source) == "running"
        for snapshot in client.snapshots() - {self.template}:
            client.create(templateID=snapshot)
            client.delete_snapshot(snapshot)
        for sandbox in self.server.sandbox_ids():
            client.resume(sandbox)
            assert client.ask(sandbox) == self.secret
        client.kill(*self.others())
        wait_until(
            lambda: len(support.machines(self.server)) == support.stored(self.server)[0] == 1,
            "all machines but the source to go",
            timeout=20,
        )
        return self.steps

    def attempt(self, listener, method, path, **body):
        """The reply, if it acknowledges."""
        reply = None
        self.plan.arm(*self.fault)
        with suppress(httpx.TransportError):
            reply = listener.request(method, path, json=body if method == "POST" else None)
        self.steps = self.plan.disarm()
        if self.fault[:1] == ("daemon",) and self.steps >= self.fault[1]:
            self.server.process.wait(30)
            self.server.start()
        else:
            assert reply is not None
            assert self.fault or reply.is_success, reply.text
            assert "internal error" not in reply.text
        return reply if reply is not None and reply.is_success else None

    def others(self):
        return self.server.sandbox_ids() - {self.source}

    def copy(self, *, paused=False):
        (copy,) = self.client.fork(self.source)
        if paused:
            self.client.pause(copy)
        return copy

    def create(self):
        reply = self.attempt(self.server.api, "POST", "/v2/sandboxes", templateID=self.template)
        assert not reply or self.others() == {reply.json()["sandboxID"]}

    def fork(self):
        path = f"/sandboxes/{self.source}/fork"
        if reply := self.attempt(self.server.api, "POST", path, count=2, timeout=300):
            made = {each["sandbox"]["sandboxID"] for each in reply.json() if "sandbox" in each}
            assert self.others() == made

    def fork_all_or_nothing(self):
        path = f"/snapshots/snap_{self.template}/fork"
        reply = self.attempt(self.server.crucible, "POST", path, count=3)
        assert len(self.others()) in ((3,) if reply else (0, 3))

    def snapshot(self):
        if reply := self.attempt(self.server.api, "POST", f"/sandboxes/{self.source}/snapshots"):
            assert reply.json()["snapshotID"].split(":")[0] in self.client.snapshots()

    def pause(self):
        copy = self.copy()
        reply = self.attempt(self.server.api, "POST", f"/sandboxes/{copy}/pause")
        assert self.client.state(copy) in (("paused",) if reply else ("paused", "running"))

    def resume(self):
        copy = self.copy(paused=True)
        reply = self.attempt(self.server.api, "POST", f"/v2/sandboxes/{copy}/connect")
        assert self.client.state(copy) in (("running",) if reply else ("paused", "running"))

    def delete(self, *, paused=False):
        copy = self.copy(paused=paused)
        assert (
            not self.attempt(self.server.api, "DELETE", f"/sandboxes/{copy}") or not self.others()
        )

    def delete_paused(self):
        self.delete(paused=True)

    def delete_snapshot(self):
        snapshot = self.client.snapshot(self.source)
        reply = self.attempt(self.server.api, "DELETE", f"/templates/{snapshot}")
        assert not reply or snapshot not in self.client.snapshots()


STARTS = ["create", "fork", "fork_all_or_nothing", "resume"]
CAPTURES = ["snapshot", "pause"]
DELETIONS = ["delete", "delete_paused", "delete_snapshot"]
CASES = [
    *(("daemon", operation) for operation in STARTS + CAPTURES + DELETIONS),
    *((victim, op) for victim in ("zygote", "first zygote") for op in STARTS + CAPTURES),
    *(("restore", operation) for operation in STARTS),
]
QUICK = [
    *(("daemon", operation) for operation in ("fork_all_or_nothing", "snapshot", "pause")),
    *(("zygote", operation) for operation in ("fork", "pause", "resume")),
    ("first zygote", "create"),
    ("restore", "fork"),
    ("restore", "fork_all_or_nothing"),
]


@pytest.fixture(scope="module")
def trials(start_session_server, isolation):
    plan_file = isolation.new_folder("plan") / "plan"
    program = sys.executable, "-P", Path(faulty.__file__), plan_file
    server = start_session_server(program=program)
    before = support.stored(server)
    yield Trials(server, faulty.Plan(plan_file))
    support.Client(server).clear()
    wait_until(lambda: support.stored(server) == before, "everything to go", timeout=20)
    wait_until(lambda: len(support.helpers(server)) <= 2, "all zygotes but base's to go")
    assert "Traceback" not in server.log, server.log[server.log.find("Traceback") - 300 :][:4000]
    server.stop()


@pytest.mark.parametrize(("victim", "operation"), QUICK)
def test_a_fault_at_a_seeded_step(trials, victim, operation):
    steps = trials.run(operation)
    trials.run(operation, victim, random.Random(f"{SEED} {victim} {operation}").randint(1, steps))


def test_a_create_does_without_a_spare_that_died(trials):
    server, client = trials.server, trials.client
    client.kill(client.create(), client.create())
    for victims in "guests", "restores":
        wait_until(lambda: "\nkeiki_spares 2" in server.crucible.get("/metrics").text, "spares")
        for name, pids in support.machines(server).items():
            for pid in pids if name != trials.machine else ():
                if support.is_guest(pid) == (victims == "guests"):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        before = server.log.count("A spare could not be used")
        for sandbox in client.create(), client.create():
            assert client.shell(sandbox, "ip -4 -o address show scope global | wc -l") == "1"
            client.kill(sandbox)
        assert server.log.count("A spare could not be used") == before + 2
    server.restart()  # Spares would count as left over.


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("victim", "operation"), CASES)
def test_a_fault_at_every_step(trials, victim, operation):
    steps = trials.run(operation)
    stride = int(os.environ.get("FAULT_STRIDE", "1"))
    for step in range(1 + SEED % stride, steps + 1, stride):
        print(f"killing the {victim} at step {step} of {steps} in {operation}")
        trials.run(operation, victim, step)
