"""Kernel objects with state in them. Each is a generator: it sets up, yields, and then checks."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import pty
import select
import signal
import socket
import sqlite3
import struct
import subprocess
import threading
import time
from pathlib import Path

from dialogue import answer_calls

libc = ctypes.CDLL(None, use_errno=True)
IN_CREATE, IN_OVERFLOW = 0x100, 0x4000


def listening(family, address):
    listener = socket.socket(family)
    listener.bind(address)
    listener.listen()
    client = socket.socket(family)
    client.connect(listener.getsockname())
    client.settimeout(20)
    listener.settimeout(20)
    return listener, client


def watching(folder):
    os.mkdir(folder)
    fd = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(fd, folder.encode(), IN_CREATE) == 1
    return fd


def events(fd):
    data, found = os.read(fd, 4096), []
    while data:
        _, mask, _, size = struct.unpack_from("iIII", data)
        found.append(
            "overflow" if mask & IN_OVERFLOW else data[16 : 16 + size].strip(b"\0").decode()
        )
        data = data[16 + size :]
    return found


def pipe_and_fifo():
    reading, writing = os.pipe()
    os.mkfifo("fifo")
    fifo = os.open("fifo", os.O_RDWR)
    os.write(writing, b"pipe"), os.write(fifo, b"fifo")
    yield
    assert (os.read(reading, 9), os.read(fifo, 9)) == (b"pipe", b"fifo")


def deleted_file():
    with open("deleted", "w+") as file:
        print("kept", file=file, flush=True)
        os.unlink("deleted")
        yield
        file.seek(0)
        assert file.read() == "kept\n"


def file_open_under_a_deleted_name():
    with open("first", "w") as file:
        os.link("first", "second")
        os.unlink("first")
        yield
        file.write("through")
    assert Path("second").read_text() == "through"
    assert not [name for name in os.listdir() if name.startswith("link_remap")]


def file_of_the_template_that_was_replaced():
    with open(".bashrc") as file:
        text = Path(".bashrc").read_text()
        Path("new").write_text("new")
        os.rename("new", ".bashrc")
        yield
        assert (file.read(), Path(".bashrc").read_text()) == (text, "new")


def deleted_folder():
    os.mkdir("gone")
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd="gone")
    os.rmdir("gone")
    yield
    child.communicate()
    assert child.returncode == 0
    assert not os.path.exists("gone")


def deleted_folder_whose_name_is_taken():
    os.mkdir("build")
    fd = os.open("build", os.O_RDONLY)
    os.rmdir("build"), os.mkdir("build")
    yield
    assert not os.path.samestat(os.fstat(fd), os.stat("build"))


def deleted_files_with_nowhere_to_be():
    os.makedirs("x/y/z"), os.mkdir("became_a_file")
    names = "x/y/z/f", "became_a_file/f", "n" * 255
    fds = [os.open(name, os.O_RDWR | os.O_CREAT) for name in names]
    for fd in fds:
        os.write(fd, b"kept")
    subprocess.run(["rm", "-r", "x", "became_a_file", "n" * 255], check=True)
    Path("became_a_file").touch()
    yield
    assert {os.pread(fd, 9, 0) for fd in fds} == {b"kept"}
    assert not [name for name in os.listdir() if name == "x" or name.startswith("deleted.")]


def file_that_never_had_a_name():
    fd = os.open(".", os.O_RDWR | os.O_TMPFILE)
    os.write(fd, b"kept")
    yield
    assert os.pread(fd, 9, 0) == b"kept"


def listener_whose_path_was_deleted():
    os.mkdir("sockets")
    listener, client = listening(socket.AF_UNIX, os.path.abspath("sockets/s"))
    accepted, _ = listener.accept()
    os.unlink("sockets/s"), os.rmdir("sockets")
    yield
    client.sendall(b"on")
    assert accepted.recv(9) == b"on"


def listener_bound_from_another_folder():
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("s")
    listener.listen()
    os.chdir("..")
    yield
    socket.socket(socket.AF_UNIX).connect("elsewhere/s")


def listeners_that_were_moved():
    os.mkdir("draft")
    listeners = {name: socket.socket(socket.AF_UNIX) for name in ("renamed", "linked", "kept")}
    for name, listener in listeners.items():
        listener.bind(os.path.abspath(f"draft/{name}.new"))
        listener.listen()
    os.rename("draft/renamed.new", "draft/renamed")
    os.link("draft/linked.new", "draft/linked"), os.unlink("draft/linked.new")
    os.rename("draft", folder := "final" * 20)
    yield
    assert sorted(os.listdir(folder)) == ["kept.new", "linked", "renamed"]
    os.symlink(folder, "short")
    for name in os.listdir(folder):
        socket.socket(socket.AF_UNIX).connect(f"short/{name}")
        listeners[name.removesuffix(".new")].accept()


def database_with_nothing_in_it_yet():
    first = sqlite3.connect("empty.db", isolation_level=None)
    yield
    first.execute("begin immediate")
    try:
        sqlite3.connect("empty.db", timeout=0).execute("begin immediate")
    except sqlite3.OperationalError:
        return
    raise AssertionError("two connections have the write lock")


def terminal_whose_program_has_ended():
    master, slave = pty.openpty()
    os.write(slave, b"line\n" * 1500)
    os.close(slave)
    yield
    output = b""
    with contextlib.suppress(OSError):
        while True:
            assert select.select([master], [], [], 20)[0]
            output += os.read(master, 9999)
    assert output == b"line\r\n" * 1500


def terminal_that_is_full():
    master, slave = pty.openpty()
    os.set_blocking(slave, False)
    unread = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            unread += os.write(slave, b"x" * 1000)
    yield
    while unread:
        assert select.select([master], [], [], 20)[0]
        unread -= len(os.read(master, 9999))


def terminal_whose_job_has_ended():
    (orders, order), (child, master) = os.pipe(), pty.fork()
    if not child:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        job = subprocess.Popen(["true"], process_group=0)
        os.tcsetpgrp(0, job.pid)
        job.wait()
        os.dup2(orders, 0), os.write(1, b".")
        os.execvp("head", ["head", "-c1"])
    os.read(master, 1)
    yield
    os.write(order, b".")
    assert os.waitpid(child, 0)[1] == 0


def proc_files_of_threads_and_descriptors():
    (thread := threading.Thread(target=(done := threading.Event()).wait)).start()
    task = f"/proc/self/task/{thread.native_id}"
    fds = [os.open(path, os.O_RDONLY) for path in (task, f"{task}/stat", "/proc/self/fdinfo/0")]
    own = os.open(f"/proc/self/task/{os.getpid()}/comm", os.O_RDONLY)
    yield
    assert os.read(own, 99) == b"python3\n"
    done.set(), thread.join(), *map(os.close, fds)


def calls_that_wait_are_not_interrupted():
    (reader, writer), results = os.pipe(), []
    entry = ctypes.create_string_buffer(struct.pack("ihh", reader, select.POLLIN, 0))
    polling = threading.Thread(target=lambda: results.append(libc.poll(entry, 1, -1)))
    polling.start()
    sleeper = subprocess.Popen(["perl", "-e", "$| = 1; print 1; sleep 999"], stdout=subprocess.PIPE)
    sleeper.stdout.read(1)
    while "(perl) S" not in Path(f"/proc/{sleeper.pid}/stat").read_text():
        time.sleep(0.001)
    yield
    os.write(writer, b"."), polling.join(), sleeper.kill()
    assert (results, sleeper.wait()) == ([1], -signal.SIGKILL)


def program_that_lost_its_permission():
    subprocess.run(["cp", "/bin/cat", "cat"], check=True)
    child = subprocess.Popen(["./cat"], stdin=subprocess.PIPE)
    os.chmod("cat", 0o600)
    yield
    child.communicate()


def terminal_with_half_a_line_and_its_echo():
    master, slave = pty.openpty()
    os.write(slave, b"out\n")
    os.write(master, b"one\rtwo\x04half")
    yield
    os.write(master, b"\x7f\r")
    assert [os.read(slave, 99) for _ in range(3)] == [b"one\n", b"two", b"hal\n"]
    expected, shown = b"out\r\none\r\ntwohalf\b \b\r\n", b""
    while len(shown) < len(expected):
        shown += os.read(master, 99)
    assert shown == expected


def sudo_in_the_foreground_of_a_terminal():
    child, master = pty.fork()
    if not child:
        os.execvp("bash", ["bash", "--norc", "-ic", "sudo sh -c 'echo go; read x; exit $x'; exit"])
    while b"go" not in os.read(master, 999):
        pass
    yield
    os.write(master, b"4\r")
    assert os.waitpid(child, 0)[1] >> 8 == 4


def own_terminal_live_and_hung_up():
    """Hold it first, or its children keep the others' descriptors open."""

    def holder(leaves_its_session):
        (orders, order), (child, master) = os.pipe(), pty.fork()
        if not child:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            own = os.open("/dev/tty", os.O_RDWR)
            if leaves_its_session:
                if os.fork():
                    os._exit(os.wait()[1] >> 8)
                os.setsid()
            os.write(own, b".")
            os.read(orders, 1)
            os._exit(len(os.read(own, 9)))
        os.read(master, 1)
        return child, master, order

    os.close((hung_up := holder(False))[1])
    holders = hung_up, holder(False), holder(True)
    yield
    for length, (child, master, order) in enumerate(holders):
        os.write(order, b".")
        if length:
            os.write(master, b"\n".rjust(length))
        assert os.waitpid(child, 0)[1] >> 8 == length


def listener_keeps_its_owner():
    listener, client = listening(socket.AF_UNIX, os.path.abspath("owned.sock"))
    os.chmod("owned.sock", 0o600)
    accepted, _ = listener.accept()
    yield
    assert (os.stat("owned.sock").st_uid, os.stat("owned.sock").st_mode) == (1000, 0o140600)
    client.sendall(b"on")
    assert accepted.recv(9) == b"on"
    fresh = socket.socket(socket.AF_UNIX)
    fresh.connect("owned.sock")
    credentials = listener.accept()[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    assert struct.unpack("3i", credentials) == (os.getpid(), 1000, 1000)


def pipe_reopened_by_its_path():
    reading, writing = os.pipe()
    yield
    Path(f"/proc/self/fd/{writing}").write_text("again")
    assert os.read(reading, 9) == b"again"


def terminal_keeps_its_owner():
    _, slave = pty.openpty()
    yield
    os.close(os.open(os.ttyname(slave), os.O_RDWR | os.O_NOCTTY))


def udp_and_ipv6():
    listener, client = listening(socket.AF_INET6, ("::1", 0))
    accepted, _ = listener.accept()
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.connect(udp.getsockname())
    yield
    client.send(b"tcp"), udp.send(b"udp")
    assert (accepted.recv(9), udp.recv(9)) == (b"tcp", b"udp")


def command_under_sudo():
    child = subprocess.Popen(["sudo", "sh", "-c", "echo; read _; id -u"], stdin=-1, stdout=-1)
    child.stdout.readline()
    yield
    assert child.communicate(b"\n")[0] == b"0\n"


def process_in_a_chroot():
    script = "import os; os.chroot('/usr'); print(); input(); print(os.path.isdir('/share'))"
    child = subprocess.Popen(["sudo", "python3", "-Suc", script], stdin=-1, stdout=-1)
    child.stdout.readline()
    yield
    assert child.communicate(b"\n")[0] == b"True\n"


def files_of_the_kernel():
    names = "meminfo", "cpuinfo", "self/stat", "self/mountinfo", "net/dev", "sys/kernel/hostname"
    paths = *(f"/proc/{name}" for name in names), "/sys/devices/system/cpu/online", "/dev/urandom"
    fds = [os.open(path, os.O_RDONLY) for path in paths]
    yield
    assert all(os.pread(fd, 9, 0) for fd in fds)


def watch_on_a_file_of_the_template():
    fd = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(fd, b".profile", 2) == 1
    yield
    Path(".profile").write_text("")
    assert events(fd)


def watch_on_a_renamed_file():
    Path("before").touch()
    fd = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(fd, b"before", 2) == 1
    os.rename("before", "after")
    yield
    Path("after").write_text("x")
    assert events(fd)


def deleted_program():
    subprocess.run(["cp", "/bin/cat", "cat"], check=True)
    child = subprocess.Popen(["./cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    os.unlink("cat")
    yield
    assert child.communicate(b"alive")[0] == b"alive"


def half_read_folder():
    os.mkdir("many")
    names = [f"{number:0100}" for number in range(1000)]
    for name in names:
        Path("many", name).touch()
    with os.scandir("many") as listing, open(f"many/{names[0]}", "w"):
        first = [next(listing).name for _ in range(400)]
        for name in first[1:200]:
            os.unlink(f"many/{name}")
        yield
        assert sorted(first + [entry.name for entry in listing]) == names


def locks():
    with open("flocked", "w") as whole, open("ranged", "w+") as ranged:
        fcntl.flock(whole, fcntl.LOCK_EX)
        ranged.truncate(4096)
        mapping = mmap.mmap(ranged.fileno(), 4096)
        fcntl.lockf(ranged, fcntl.LOCK_EX, 5, 3)
        yield
        assert subprocess.run(["flock", "-n", "flocked", "true"]).returncode == 1
        assert " 3 7\n" in Path(f"/proc/self/fdinfo/{ranged.fileno()}").read_text()
        mapping[:4] = b"text"
        assert ranged.read(4) == "text"


def event_descriptors():
    counter, poll = os.eventfd(7), select.epoll()
    poll.register(counter, select.EPOLLIN)
    yield
    assert poll.poll(0) == [(counter, select.EPOLLIN)]
    assert os.eventfd_read(counter) == 7


def pending_signal_and_timer():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)
    signal.setitimer(signal.ITIMER_REAL, 1000)
    yield
    assert signal.sigpending() == {signal.SIGUSR1}
    assert 800 < signal.setitimer(signal.ITIMER_REAL, 0)[0] < 1000


def stopped_child_and_zombie():
    stopped, dead = subprocess.Popen(["sleep", "600"]), subprocess.Popen(["sh", "-c", "exit 7"])
    pidfd = os.pidfd_open(stopped.pid)
    stopped.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
    os.waitid(os.P_PID, dead.pid, os.WEXITED | os.WNOWAIT)
    yield
    assert "(stopped)" in Path(f"/proc/{stopped.pid}/status").read_text()
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    assert (stopped.wait(), dead.wait()) == (-signal.SIGKILL, 7)


def orphan_of_a_session_that_ended():
    script = "sleep 600 >/dev/null & echo $!"
    pid = int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
    session = os.getsid(pid)
    yield
    assert os.getsid(pid) == session


def child_older_than_its_parents_session():
    script = "sleep 600 >/dev/null & echo $!; exec setsid sh -c 'echo; exec cat'"
    parent = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pid = int(parent.stdout.readline())
    parent.stdout.readline()
    yield
    assert os.getsid(pid) == os.getsid(0)


def terminal_with_unread_text():
    master, slave = pty.openpty()
    os.write(slave, b"out")
    os.write(master, b"in\n")
    select.select([slave], [], [])
    yield
    assert os.read(master, 3) == b"out"
    assert select.select([slave], [], [], 5)[0]
    assert os.read(slave, 9) == b"in\n"


def descriptor_in_flight():
    sender, receiver = socket.socketpair()
    socket.send_fds(sender, [b"fd"], [os.eventfd(3)])
    yield
    assert os.eventfd_read(socket.recv_fds(receiver, 9, 1)[1][0]) == 3


def tcp_with_unread_data_and_half_closed():
    listener, client = listening(socket.AF_INET, ("127.0.0.1", 0))
    accepted, _ = listener.accept()
    client.sendall(b"request")
    client.shutdown(socket.SHUT_WR)
    yield
    assert (accepted.recv(9), accepted.recv(9)) == (b"request", b"")
    accepted.sendall(b"reply")
    assert client.recv(9) == b"reply"


def unaccepted_unix_connection():
    listener, client = listening(socket.AF_UNIX, "listener")
    yield
    client.sendall(b"late")
    assert listener.accept()[0].recv(9) == b"late"


def system_v_queue_and_semaphore():
    queue, semaphore = libc.msgget(0, 0o600), libc.semget(0, 1, 0o600)
    libc.msgsnd(queue, struct.pack("l4s", 1, b"text"), 4, 0)
    libc.semctl(semaphore, 0, 16, 5)
    yield
    assert libc.msgrcv(queue, ctypes.create_string_buffer(16), 8, 0, 0o4000) == 4
    assert libc.semctl(semaphore, 0, 12) == 5


def watch_on_a_folder():
    fd = watching("quiet")
    yield
    Path("quiet/new").touch()
    assert events(fd) == ["new"]


def watch_on_a_deleted_file():
    with open("watched", "w") as file:
        fd = libc.inotify_init1(os.O_NONBLOCK)
        assert libc.inotify_add_watch(fd, b"watched", 2) == 1
        os.unlink("watched")
        yield
        file.write("x")
    assert events(fd)


def proc_file_of_a_process_that_ended():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with open(f"/proc/{child.pid}/stat"):
        child.communicate()
        yield


def netlink_socket():
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as routes:
        routes.bind((0, 1))
        yield
        assert routes.getsockname()[1] == 1


# The rest cannot be carried as they are. What they yield last is what became of them.


def unaccepted_tcp_connection():
    listener, client = listening(socket.AF_INET, ("127.0.0.1", 0))
    client.sendall(b"request")
    yield
    if select.select([listener], [], [], 0)[0]:
        yield listener.accept()[0].recv(9).decode()
    try:
        yield client.recv(9).decode() or "closed"
    except ConnectionResetError:
        yield "reset"


def unread_file_events():
    fd = watching("busy")
    Path("busy/early").touch()
    yield
    Path("busy/late").touch()
    yield events(fd)


def once_frozen(catch_up):
    """Run it on a thread as soon as a dump has been tried, which interrupts epoll_wait."""
    found, poll = [], select.epoll()

    def wait():
        libc.epoll_wait(poll.fileno(), ctypes.create_string_buffer(16), 1, -1)
        found.extend(catch_up())

    (thread := threading.Thread(target=wait)).start()
    while not Path(f"/proc/self/task/{thread.native_id}/syscall").read_text().startswith("232 "):
        time.sleep(0.01)
    yield
    thread.join()
    yield found


def backlog_that_clears_once_frozen():
    fd = watching("slow")
    Path("slow/early").touch()
    listener, client = listening(socket.AF_INET, ("127.0.0.1", 0))
    client.sendall(b"request")
    yield from once_frozen(lambda: [*events(fd), listener.accept()[0].recv(9).decode()])


def unix_request_accepted_once_frozen():
    listener, client = listening(socket.AF_UNIX, "slow.sock")
    client.sendall(b"request")
    yield from once_frozen(lambda: [listener.accept()[0].recv(9).decode()])


def unaccepted_unix_connection_with_data():
    listener, client = listening(socket.AF_UNIX, "stuck.sock")
    client.sendall(b"request")
    yield
    yield listener.accept()[0].recv(9).decode()


def process_whose_main_thread_ended():
    script = "import ctypes, os, threading as t; t.Thread(target=os.read, args=(0, 1)).start()"
    child = subprocess.Popen(
        ["python3", "-Sc", f"{script}; ctypes.CDLL(None).syscall(60, 0)"], stdin=-1
    )
    while "zombie" not in Path(f"/proc/{child.pid}/status").read_text():
        time.sleep(0.01)
    yield
    child.kill(), child.wait()


def watch_on_a_deleted_folder():
    watching("dropped")
    held = os.open("dropped", os.O_RDONLY)
    os.rmdir("dropped")
    yield
    os.close(held)


def traced_child():
    command = ["python3", "-Sc", "import ctypes; print(ctypes.CDLL(None).ptrace(0,0,0,0)); input()"]
    child = subprocess.Popen(["env", "PYTHONUNBUFFERED=1", *command], stdin=-1, stdout=-1)
    assert child.stdout.readline() == b"0\n"
    yield
    child.communicate(b"\n")


def corked_udp_socket():
    with socket.socket(type=socket.SOCK_DGRAM) as corked:
        corked.setsockopt(socket.IPPROTO_UDP, 1, 1)
        yield


def netlink_socket_with_an_unread_reply():
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as routes:
        routes.send(struct.pack("IHHII4x", 20, 18, 0x301, 1, 0))
        yield


held = {}


def hold(*names):
    for name in names:
        held[name] = globals()[name]()
        next(held[name])
    return os.getpid()


answer_calls({"hold": hold, "check": lambda name: next(held.pop(name), None)})
