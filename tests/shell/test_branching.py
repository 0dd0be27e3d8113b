import json
import signal
import subprocess

from e2b import Sandbox

from tests.harness.server import KEIKI


def test_fork_compare_promote_and_roll_back(cli, tmp_path):
    main = cli("create", "-m", "name=a b&c=%41", "-e", "WHO=main")
    parent = Sandbox.connect(main)
    parent.files.write("repo/a.txt", "one\n")
    before = cli("snapshot", main)

    good, other = cli("fork", main, "-n", 2, "-e", "WHO=copy", "-m", "name=\x1b[2J").split()
    Sandbox.connect(good).commands.run("echo $WHO > repo/a.txt; touch repo/new repo/x.o")
    assert cli("diff", good, "/home/user", "-x", "*.o").splitlines() == [
        "M /home/user/repo/a.txt",
        "A /home/user/repo/new",
    ]
    (tmp_path / "a.txt").write_text("one\n")
    patch = cli("diff", good, "/home/user/repo", "--patch", "--against", other, raw=True).stdout
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / "a.txt").read_text() == "copy\n"

    _, root, *children = cli("tree", main).splitlines()
    assert root.startswith(main) and [line[:2] for line in children] == ["├─", "├─", "└─"]
    assert children[-1].endswith(r"name=\x1b[2J")
    assert cli("ls", "-q", "-m", "name=a b&c=%41") == main

    assert cli("promote", good) == main
    assert parent.files.read("repo/a.txt") == "copy\n"
    assert cli("rollback", main, before) == ""
    assert parent.files.read("repo/a.txt") == "one\n"

    cli("snapshot", main, "--name", "spare")
    assert cli("kill", "--snapshots", "spare") not in cli("tree", main)
    gone = json.loads(cli("kill", "--tree", "--snapshots", "--json", main, other))
    assert sorted(gone["sandboxes"]) == sorted([main, other]) and len(gone["snapshots"]) == 1


def test_a_paused_sandbox_is_listed_and_resumed(cli, sandbox):
    cli("pause", sandbox.sandbox_id)
    rows = [line.split() for line in cli("ls").splitlines()]
    assert [sandbox.sandbox_id, "paused", "base"] in [row[:3] for row in rows]
    assert cli("exec", sandbox.sandbox_id, "echo", "awake") == "awake"


def test_kill_goes_on_past_a_wrong_id(cli, sandbox):
    assert "nosuch" in cli("kill", "nosuch", "../x", "", sandbox.sandbox_id, status=1)
    assert not sandbox.is_running()


def test_logs_follow_to_the_end(sandbox):
    sandbox.commands.run(r"printf 'ear''ly\033[2J\n'")
    argv = [*KEIKI, "logs", "-f", sandbox.sandbox_id]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as follower:
        next(line for line in follower.stdout if line == "early\\x1b[2J\n")
        sandbox.commands.run("echo la''te")
        sandbox.kill()
        rest = follower.stdout.read()
    assert rest.count("late\n") == 1 and "early" not in rest and "ended: " in rest
    assert follower.returncode == 0


def test_logs_say_when_a_burst_outran_them(sandbox):
    argv = [*KEIKI, "logs", "-f", sandbox.sandbox_id]
    sandbox.commands.run("true")
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        follower.stdout.readline()
        follower.send_signal(signal.SIGSTOP)
        try:
            sandbox.commands.run("seq 500000")
            sandbox.kill()
        finally:
            follower.send_signal(signal.SIGCONT)
        output, complaint = follower.communicate(timeout=60)
    assert b"\n500000\n" in output and complaint.count(b"is missing") == 1
