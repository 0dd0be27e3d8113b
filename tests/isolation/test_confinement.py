"""What a guest's root is, and is not. Every request here is harmless if it is granted."""

import errno
import os
import re
import stat
from pathlib import Path

import pyseccomp
import pytest

from keiki.core.guest import capture_guest
from keiki.engine.container import seccomp

# Docker's default profile refuses these to a container with its default capabilities.
REFUSED_BY_DOCKER = """
acct add_key bpf clock_settime delete_module fanotify_init finit_module fsconfig fsmount fsopen
fspick get_mempolicy init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp
kexec_file_load kexec_load keyctl lookup_dcookie mbind migrate_pages mount mount_setattr move_mount
move_pages open_by_handle_at open_tree perf_event_open pidfd_getfd pivot_root process_madvise
quotactl quotactl_fd reboot request_key set_mempolicy setdomainname sethostname setns settimeofday
swapoff swapon sysfs syslog umount2 unshare uselib userfaultfd ustat vhangup clone3
"""
LIBC = "import ctypes, os; libc = ctypes.CDLL(None, use_errno=True)\n"


def host_status(guest):
    lines = Path(f"/proc/{guest.machine.pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


async def test_guest_root_is_a_host_user_of_its_own(either_guest, new_guest):
    ours, theirs = host_status(either_guest), host_status(await new_guest())
    assert min(map(int, ours["Uid"] + ours["Gid"] + ours["Groups"])) >= 1 << 30
    assert abs(int(ours["Uid"][0]) - int(theirs["Uid"][0])) >= 65536
    docker_less_raw_and_mknod = 0xA80425FB & ~(1 << 13 | 1 << 27)
    assert int(ours["CapBnd"][0], 16) == docker_less_raw_and_mknod
    assert ours["Seccomp"] == ["2"]


async def test_it_shares_no_namespace_with_the_host(either_guest):
    for kind in "user", "pid", "mnt", "net", "ipc", "uts", "time", "cgroup":
        theirs = os.readlink(f"/proc/{either_guest.machine.pid}/ns/{kind}")
        assert theirs != os.readlink(f"/proc/self/ns/{kind}")


async def test_sudo_works(either_guest):
    done = await either_guest.run("sudo id -u", user="user")
    assert (done.stdout, done.stderr) == (b"0\n", b"")


def test_the_allowlist_has_nothing_that_docker_refuses():
    assert not set(REFUSED_BY_DOCKER.split()) & set(seccomp._ALLOWED.split())


async def test_calls_off_the_list_are_absent(either_guest):
    names = "unshare", "io_uring_setup", "io_setup", "bpf", "keyctl", "userfaultfd", "clone3"
    numbers = [pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) for name in names]
    code = f"for n in {numbers}: libc.syscall(n, 0, 0, 0, 0, 0); print(ctypes.get_errno())"
    assert set((await either_guest.python(LIBC + code)).split()) == {str(errno.ENOSYS)}


async def test_it_cannot_nest_a_user_namespace(either_guest):
    assert (await either_guest.run("unshare --user true")).exit.code != 0
    clone = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "clone")
    code = f"print(libc.syscall({clone}, 0x10000000 | 17, 0, 0, 0, 0))"
    assert await either_guest.python(LIBC + code) == "-1"


async def test_only_common_sockets_can_be_made(either_guest):
    common = [(1, 1, 0), (1, 5, 0), (2, 1, 0), (2, 1, 6), (2, 2, 0), (10, 2, 17), (16, 3, 0)]
    # Packet, vsock, crypto, raw, SCTP twice, DCCP, multipath TCP and netfilter.
    rare = [(17, 3, 0), (40, 1, 0), (38, 5, 0), (2, 3, 1), (2, 1, 132), (2, 5, 0), (2, 6, 0)]
    rare += [(10, 1, 262), (16, 3, 12)]
    code = f"print([kind for kind in {common + rare} if libc.socket(*kind) >= 0])"
    assert await either_guest.python(LIBC + code) == str(common)


async def test_it_has_the_usual_devices_and_can_make_no_other(either_guest):
    found = await either_guest.sh("find /dev -exec stat -c '%F %n' {} + | grep special")
    assert {line.split()[-1] for line in found.splitlines()} == {
        f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts/ptmx")
    }
    for numbers in "1 3", "0 0":
        assert (await either_guest.run(f"mknod /made c {numbers}")).exit.code != 0


async def test_kernel_paths_are_masked_or_read_only(either_guest):
    assert await either_guest.sh("cd /proc; cat interrupts keys key-users; ls /sys/firmware") == ""
    for path in "/proc/kcore", "/proc/kmsg", "/proc/timer_list":
        assert (await either_guest.run(f"test -c {path} || ! test -r {path}")).exit.code == 0, path
    assert await either_guest.sh("find /proc/sys /sys/kernel /.keiki -type f -writable || :") == ""
    assert (await either_guest.run("test -w /proc/sysrq-trigger")).exit.code != 0


async def test_no_host_descriptor_variable_or_path_leaks_in(either_guest, engine, images):
    # The agent may be closing its ends of this command's pipes.
    links = await either_guest.sh("readlink /proc/1/fd/* || true; readlink /proc/1/exe")
    assert "socket:" in links
    inside = r"/dev/null|/\.keiki/.*|(pipe|socket):\[\d+\]|anon_inode:.*"
    assert [link for link in links.splitlines() if not re.fullmatch(inside, link)] == []
    environment = await either_guest.sh("xargs -0n1 < /proc/1/environ | cut -d= -f1")
    assert set(environment.split()) == set(images.runtime.environment)
    seen = await either_guest.sh("cat /proc/1/maps /proc/1/cgroup /proc/1/cmdline")
    for private in "criu", "zygote", "ledger", "keiki-", str(engine._host.pool.path.parent):
        assert private not in seen
    assert str(engine._host.pool.path) not in await either_guest.sh("cat /proc/1/mountinfo")


async def test_it_can_take_no_lease_for_a_capture_to_wait_on(either_guest):
    code = "import fcntl; fcntl.fcntl(open('/tmp/file', 'w'), fcntl.F_SETLEASE, fcntl.F_WRLCK)"
    assert b"Invalid argument" in (await either_guest.run(f'python3 -c "{code}"')).stderr


async def test_it_cannot_put_itself_ahead_of_the_host(either_guest):
    assert await either_guest.sh("cat /proc/1/oom_score_adj") == "0"
    for attempt in "echo -1 > /proc/self/oom_score_adj", "chrt --fifo 1 true":
        assert (await either_guest.run(attempt)).exit.code != 0, attempt


async def test_it_cannot_forge_overlay_marks_or_leave_its_quota(either_guest):
    await either_guest.sh("mkdir /marked")
    with pytest.raises(AssertionError, match=r"PermissionError"):
        await either_guest.python(
            "import os; os.setxattr('/marked', 'trusted.overlay.opaque', b'y')"
        )
    project = "bytes(12) + bytes([7]) + bytes(15)"
    code = f"print(libc.ioctl(os.open('/marked', 0), 0x401C5820, {project}))"
    assert await either_guest.python(LIBC + code) == "-1"


async def test_a_capture_follows_no_link_and_gives_the_host_no_setuid_file(
    engine, new_guest, tmp_path
):
    (tmp_path / "secret").write_text("host")
    before = (tmp_path / "secret").stat()
    guest = await new_guest()
    await guest.sh("mkdir /d; touch /d/secret; cp /bin/true /suid; chmod 4755 /suid; mkfifo /fifo")
    await guest.fork()
    await guest.sh(f"rm -r /d; ln -s {tmp_path} /d; ln -s {tmp_path}/secret /s; chown -h 7 /s")
    await guest.python("import os; os.setxattr('/etc', 'user.overlay.opaque', b'y')")
    (copy,) = await guest.fork()
    assert await copy.sh("readlink /d; ! cat /s; test -u /suid -a -e /etc/passwd") == str(tmp_path)
    assert (tmp_path / "secret").stat() == before
    pool = engine._host.pool.path.stat()
    assert (pool.st_uid, stat.S_IMODE(pool.st_mode)) == (0, 0o700)


async def test_a_boot_follows_no_link_that_the_guest_left_at_a_mount_point(new_guest, tmp_path):
    mode = tmp_path.stat().st_mode
    guest = await new_guest()
    await guest.sh(f"rmdir /dev/shm; ln -s {tmp_path} /dev/shm; ln -sfn {tmp_path}/x /dev/stdin")
    files = await capture_guest(guest.machine, guest.agent, memory=False)
    rebooted = await new_guest.start(guest.size, files)
    files.release()
    assert await rebooted.sh("stat -c '%F %a' /dev/shm") == "directory 1777"
    assert (tmp_path.stat().st_mode, os.listdir(tmp_path)) == (mode, [])
