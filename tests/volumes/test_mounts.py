import signal
import textwrap

import pytest
from e2b import Sandbox, Volume
from e2b.exceptions import SandboxException

import keiki
from tests.e2b.support import forks_of, output, refusal
from tests.harness import wait_until


def hold(sandbox, setup):
    """Run `setup` in a Python that stays. It returns `ask(sandbox, expression)`."""
    program = textwrap.dedent(setup) + textwrap.dedent("""
        import os, sys
        for line in sys.stdin:
            open("/tmp/draft", "w").write(str(eval(line)))
            os.rename("/tmp/draft", "/tmp/answer")
    """)
    sandbox.files.write("/tmp/hold.py", "import fcntl, mmap, os, socket, sqlite3\n" + program)
    pid = sandbox.commands.run("python3 /tmp/hold.py", background=True, stdin=True, timeout=0).pid

    def ask(sandbox, expression):
        sandbox.commands.send_stdin(pid, expression + "\n")
        wait_until(lambda: sandbox.files.exists("/tmp/answer"), timeout=20)
        return output(sandbox, "cat /tmp/answer; rm /tmp/answer")

    assert ask(sandbox, "1") == "1"
    return ask


def fork_refusal(server, sandbox):
    before = server.sandbox_ids()
    message = refusal(server.api.post(f"/sandboxes/{sandbox.sandbox_id}/fork"), 409)
    assert server.sandbox_ids() == before
    return message


def test_files_outlive_a_sandbox_and_keep_their_owners(server, volume, mounted):
    volume.write_file("/given", "from the API\n")
    mounted.commands.run("echo more >> /data/given; sudo touch /data/roots")
    assert mounted.get_info().volume_mounts == [{"name": volume.name, "path": "/data"}]
    assert mounted.sandbox_id in refusal(server.api.delete(f"/volumes/{volume.volume_id}"), 409)
    other = Sandbox.create(volume_mounts={"/home/user/a b/v": volume.name})
    mounted.kill()

    owners = output(other, "cd 'a b'; cat v/given; stat -c %U . v/given v/roots")
    assert owners == "from the API\nmore\nuser\nuser\nroot\n"
    assert [each.uid for each in volume.list("/")] == [1000, 0]
    (copy,) = forks_of(other, 1)
    assert copy.files.read("a b/v/given") == "from the API\nmore\n"


def test_forks_share_the_volume_and_what_is_read_or_appended(volume, mounted):
    volume.write_file("/input", "abcdef")
    mounted.commands.run("cp /bin/sleep /data/")
    mounted.commands.run("/data/sleep 999", background=True, timeout=0)
    watcher = mounted.files.watch_dir("/data")
    ask = hold(
        mounted,
        """
        os.chdir("/data")
        log, source = open("log", "ab", 0), open("input", "rb", 0)
        source.read(2)
        """,
    )
    (child,) = forks_of(mounted, 1)
    family = [mounted, child, *forks_of(child, 2)]
    for index, each in enumerate(family):
        assert (
            ask(each, f"source.read(2), log.write(b'{index}'), os.getcwd()")
            == "(b'cd', 1, '/data')"
        )
        assert "/data/sleep" in output(each, "readlink /proc/[0-9]*/exe; true")
    assert volume.read_file("/log") == "0123"
    assert "log" in [event.name for event in watcher.get_new_events()]


def test_what_copies_would_spoil_stops_a_fork_until_it_is_closed(server, volume, mounted):
    volume.write_file("/f", "x" * 4096)
    ask = hold(
        mounted,
        """
        def mapped():
            with open("/data/f", "a+b") as file:
                return mmap.mmap(file.fileno(), 0)
        def locked():
            fcntl.flock(file := open("/data/f"), fcntl.LOCK_EX)
            return file
        def bound():
            (listener := socket.socket(socket.AF_UNIX)).bind("/data/socket")
            return listener
        """,
    )
    for opening, cause in (
        ("open('/data/f', 'r+')", "'/data/f' is open for writing"),
        ("mapped()", "'/data/f' is mapped for writing"),
        ("locked()", "'/data/f' is locked"),
        ("bound()", "'/data/socket' is a bound socket"),
    ):
        ask(mounted, f"(held := {opening})")
        assert cause in fork_refusal(server, mounted)
        ask(mounted, "held.close()")
    assert ask(forks_of(mounted, 1)[0], "sorted(os.listdir('/data'))") == "['f', 'socket']"


def test_a_database_on_a_volume_goes_on_after_a_pause(server, volume, mounted):
    ask = hold(
        mounted,
        """
        import tempfile
        db = sqlite3.connect("/data/db")
        db.executescript("pragma journal_mode=wal; create table t(n); insert into t values (1)")
        db.execute("insert into t values (2)")
        nameless = tempfile.NamedTemporaryFile(dir="/data", buffering=0, delete=False)
        nameless.write(b"kept")
        os.unlink(nameless.name)
        """,
    )
    mounted.pause()
    assert "/data/" in fork_refusal(server, mounted)
    volume.write_file("/unrelated", "")
    mounted.connect()
    assert ask(mounted, "db.commit(), os.pread(nameless.fileno(), 9, 0)") == "(None, b'kept')"
    other = Sandbox.create(volume_mounts={"/v": volume})
    query = "import sqlite3; print(*sqlite3.connect('/v/db').execute('select n from t'))"
    assert output(other, f'python3 -c "{query}"') == "(1,) (2,)\n"
    assert [each.name for each in volume.list("/")] == ["db", "db-shm", "db-wal", "unrelated"]


def test_a_writer_does_not_wake_to_a_file_that_changed(server, volume, mounted):
    volume.write_file("/read", "short")
    ask = hold(mounted, "written, read = open('/data/f', 'w'), open('/data/read')")
    other = Sandbox.create(volume_mounts={"/data": volume})
    mounted.pause()
    other.commands.run("echo er >> /data/read")
    mounted.connect()
    assert ask(mounted, "read.read()") == "shorter\n"

    mounted.pause()
    other.commands.run("echo theirs > /data/f")
    with pytest.raises(SandboxException, match=r"'/data/f' was open for writing.*has changed"):
        mounted.connect()
    reply = server.api.post(f"/sandboxes/{mounted.sandbox_id}/connect", json={"memory": False})
    assert reply.status_code == 201, reply.text
    assert output(mounted, "cat /data/f; ls /tmp/hold.py") == "theirs\n/tmp/hold.py\n"


def test_a_resume_waits_for_a_lock_that_another_has_taken(volume, mounted):
    volume.write_file("/f", "")
    locking = "fcntl.flock(file := open('/data/f'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    ask = hold(mounted, locking)
    mounted.pause()
    hold(other := Sandbox.create(volume_mounts={"/data": volume}), locking)
    with pytest.raises(SandboxException, match=r"409.*'/data/f'"):
        mounted.connect()
    other.kill()
    assert ask(mounted.connect(), "file.name") == "/data/f"
    assert output(mounted, "flock -n /data/f true || echo held") == "held\n"


def test_rollback_and_promote_keep_the_volume_as_it_is(volume):
    sandbox = keiki.Sandbox.create(timeout=300, volume_mounts={"/data": volume})
    snapshot = sandbox.create_snapshot()
    sandbox.commands.run("echo one | tee local > /data/log")
    sandbox.rollback(snapshot)
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert output(sandbox, "cat /data/log; test ! -e local") == "one\n"

    (copy,) = sandbox.fork(timeout=300)
    ask = hold(copy, "log = open('/data/log', 'ab', 0); log.write(b'two')")
    copy.promote()
    assert ask(sandbox, "log.write(b'!')") == "1"
    assert volume.read_file("/log") == "one\ntwo!"


@pytest.mark.parametrize("locks", [False, True])
def test_a_fork_that_writes_to_a_volume_is_promoted_whole_or_not_at_all(server, mounted, locks):
    (copy,) = forks_of(mounted, 1)
    ask = hold(
        copy, f"file = open('/data/f', 'wb', 0); {locks} and fcntl.flock(file, fcntl.LOCK_EX)"
    )
    ask(copy, "file.write(b'a')")
    reply = server.api.post(f"/sandboxes/{copy.sandbox_id}/promote")
    assert (reply.status_code, "'/data/f'" in reply.text) == (409 if locks else 200, locks)
    ask(copy if locks else mounted, "file.write(b'b')")
    assert mounted.files.read("/data/f") == "ab"


def test_a_snapshot_takes_no_volume_along(server, volume, mounted, name):
    volume.write_file("/private", "x")
    ask = hold(mounted, "os.chdir('/data')")
    reply = server.api.post(f"/sandboxes/{mounted.sandbox_id}/snapshots")
    assert "'/data' is in use" in refusal(reply, 409)
    ask(mounted, "os.chdir('/')")
    snapshot = mounted.create_snapshot().snapshot_id

    assert ask(Sandbox.create(snapshot), "os.listdir('/data')") == "[]"
    (second := Volume.create(f"{name}-2")).write_file("/other", "")
    with_second = Sandbox.create(snapshot, volume_mounts={"/data": second})
    assert ask(with_second, "os.listdir('/data')") == "['other']"
    Sandbox.delete_snapshot(snapshot)


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["data"], "absolute"),
        (["/a/../b"], "'..'"),
        (["//"], "'/'"),
        (["/proc/x"], "'/proc/x'"),
        (["/a\nb"], "control character"),
        (["/a", "/b"], "twice"),
        (["/etc/passwd"], "a file or a link"),
        (["/bin/x"], "a file or a link"),
    ],
)
def test_a_bad_mount_is_refused_with_its_cause(server, paths, cause):
    server.api.post("/volumes", json={"name": "for-bad-mounts"})
    mounts = [{"name": "for-bad-mounts", "path": path} for path in paths]
    reply = server.api.post("/sandboxes", json={"templateID": "base", "volumeMounts": mounts})
    assert cause in refusal(reply, 400)


def test_a_mounted_volume_outlives_the_server(start_server, name):
    server = start_server()
    volume, api = Volume.create(name, **server.sdk), {"api_url": server.url}
    running = Sandbox.create(volume_mounts={"/data": name}, **server.sdk)
    ask = hold(running, "log = open('/data/log', 'ab', 0); log.write(b'1')")
    (paused,) = forks_of(running, 1)
    paused.pause()
    server.stop(signal.SIGKILL)
    server.start()

    ask(running, "log.write(b'2')")
    assert volume.read_file("/log", **api) == "12"
    volume.write_file("/new", "seen", **api)
    for each in paused.connect(), forks_of(running, 1)[0], running:
        assert ask(each, "log.write(b'3'), open('/data/new').read()") == "(1, 'seen')"
    assert volume.read_file("/log", **api) == "12333"
    refusal(server.api.delete(f"/volumes/{volume.volume_id}"), 409)
