"""Fork's options, and map."""

import re

import pytest
from e2b import InvalidArgumentException, Sandbox, SandboxException, SandboxNotFoundException

from keiki import Task, Variant
from tests.branching.support import recall, run
from tests.harness import wait_until


def alive(sandbox):
    return [node.id for node in sandbox.lineage(disk=False)[1:]]


def test_each_copy_has_its_own_variables_and_metadata(server, sandbox):
    variants = [Variant(envs={"B": "1"}, metadata={"arm": "x"}), Variant()]
    copies = sandbox.fork(60, envs={"A": "all", "B": "all"}, metadata={"m": "n"}, copies=variants)
    assert [run(copy, "echo $A $B") for copy in copies] == ["all 1", "all all"]
    assert [copy.get_info().metadata for copy in copies] == [{"m": "n", "arm": "x"}, {"m": "n"}]
    assert run(sandbox, "echo $A") == ""

    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    for body in {"count": 1, "copies": [{}, {}]}, {"copies": [{}, {"envVars": {"a=b": ""}}]}:
        assert server.api.post(path, json=body).status_code == 400
    assert len(alive(sandbox)) == 2
    timing = server.api.post(path).headers["Server-Timing"]
    phases = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", timing)}
    assert min(phases.values()) > 0
    assert phases["capture"] + phases["restore"] == pytest.approx(phases["total"], abs=0.2)


def test_map_keeps_none_and_reports_every_outcome(sandbox):
    sandbox.files.write("dir/base", "b")
    tasks = [
        Task(files={"dir/in": "é"}, envs={"N": "0"}),
        Task(files={"dir/in": b"\xff"}),
        "echo oops >&2; exit 3",
        "sleep 100",
        Task(files={"dir": ""}),
        Task("pwd", cwd="/tmp"),
    ]
    results = sandbox.map(tasks, cmd="cat base in; echo $N", cwd="dir", command_timeout=3)
    assert [(r.status, r.exit_code, r.stdout, r.stderr) for r in results] == [
        ("succeeded", 0, "bé0\n", ""),
        ("succeeded", 0, "b\ufffd\n", ""),
        ("failed", 3, "", "oops\n"),
        ("timed_out", -1, "", ""),
        ("error", None, "", ""),
        ("succeeded", 0, "/tmp\n", ""),
    ]
    assert "dir" in str(results[4].error)
    assert not any(result.sandbox for result in results) and not alive(sandbox)
    assert [change.path for change in sandbox.diff()] == ["/home/user/dir/base"]


def test_map_keeps_the_first_success_or_all(warm):
    results = list(warm.imap(["sleep 100", "false", "touch won"], keep="first"))
    assert {result.index: result.status for result in results}[0] == "cancelled"
    [winner] = [result.sandbox for result in results if result.sandbox]
    assert alive(warm) == [winner.sandbox_id]
    assert winner.files.exists("won") and recall(winner) == "warm"
    assert winner.get_info().allow_internet_access is not False
    winner.kill()

    results = warm.map(["true", "false"], keep="all", timeout=1000)
    infos = [result.sandbox.get_info() for result in results]
    assert all(1000 <= (info.end_at - info.started_at).total_seconds() < 1060 for info in infos)


def test_results_come_as_they_finish_and_leaving_kills_the_rest(sandbox):
    results = sandbox.imap(["sleep 100", "true"])
    assert next(results).index == 1
    [waiting] = alive(sandbox)
    assert Sandbox.get_info(waiting).allow_internet_access is False
    results.close()
    wait_until(lambda: not alive(sandbox))


def test_bad_maps_start_nothing(sandbox):
    for tasks in [], ["true"] * 101, "true":
        with pytest.raises(InvalidArgumentException):
            sandbox.map(tasks)
    with pytest.raises(SandboxException, match="Task 1 has no cmd"):
        sandbox.map(["true", Task()])
    with pytest.raises(TypeError, match="kepe"):
        sandbox.map(["true"], kepe="all")
    assert not alive(sandbox)
    sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.map(["true"])
