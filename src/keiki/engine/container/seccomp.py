"""The system calls that a guest may make.

All others answer ENOSYS, which programs take as an older kernel and work around. That is also how
a guest is kept from what CRIU cannot carry, such as io_uring and userfaultfd, and from io_setup,
whose allowance is one for the whole host.
"""

import errno
import fcntl
import socket

import pyseccomp  # type: ignore[import-untyped]

_ALLOWED = """
accept accept4 access adjtimex alarm arch_prctl bind brk cachestat capget capset chdir chmod chown
chroot clock_adjtime clock_getres clock_gettime clock_nanosleep close close_range connect
copy_file_range creat dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2
epoll_wait eventfd eventfd2 execve execveat exit exit_group faccessat faccessat2 fadvise64 fallocate
fchdir fchmod fchmodat fchmodat2 fchown fchownat fdatasync fgetxattr flistxattr flock fork
fremovexattr fsetxattr fstat fstatfs fsync ftruncate futex futex_requeue futex_wait futex_waitv
futex_wake futimesat get_robust_list getcpu getcwd getdents getdents64 getegid geteuid getgid
getgroups getitimer getpeername getpgid getpgrp getpid getppid getpriority getrandom getresgid
getresuid getrlimit getrusage getsid getsockname getsockopt gettid gettimeofday getuid getxattr
inotify_add_watch inotify_init inotify_init1 inotify_rm_watch ioctl ioprio_get ioprio_set kill
lchown lgetxattr link linkat listen listxattr llistxattr lremovexattr lseek lsetxattr lstat madvise
membarrier memfd_create mincore mkdir mkdirat mknod mknodat mlock mlock2 mlockall mmap mprotect
mremap msgctl msgget msgrcv msgsnd msync munlock munlockall munmap nanosleep newfstatat open openat
openat2 pause pidfd_open pidfd_send_signal pipe pipe2 poll ppoll prctl pread64 preadv preadv2
prlimit64 process_vm_readv process_vm_writev pselect6 ptrace pwrite64 pwritev pwritev2 read
readahead readlink readlinkat readv recvfrom recvmmsg recvmsg removexattr rename renameat renameat2
restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min
sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield seccomp select semctl
semget semop semtimedop sendfile sendmmsg sendmsg sendto set_robust_list set_tid_address setfsgid
setfsuid setgid setgroups setitimer setpgid setpriority setregid setresgid setresuid setreuid
setrlimit setsid setsockopt setuid setxattr shmat shmctl shmdt shmget shutdown sigaltstack signalfd
signalfd4 splice stat statfs statx symlink symlinkat sync sync_file_range syncfs sysinfo tee tgkill
time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
timerfd_gettime timerfd_settime times tkill truncate umask uname unlink unlinkat utime utimensat
utimes vfork vmsplice wait4 waitid write writev
"""
_NAMESPACE_FLAGS = 0x7E020000
_SOCKET_TYPE = 0xF
_IP_PROTOCOLS = (socket.IPPROTO_ICMP, socket.IPPROTO_TCP, socket.IPPROTO_UDP, socket.IPPROTO_ICMPV6)
_NETLINK_PROTOCOLS = (0, 4, 15)  # routes, socket listings, device events
_NETLINK_AUDIT = 9
_PERSONALITIES = (0x0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
_BINARY_TREE = 2


def build() -> pyseccomp.SyscallFilter:
    absent, allow = pyseccomp.ERRNO(errno.ENOSYS), pyseccomp.ALLOW
    rules = pyseccomp.SyscallFilter(absent)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, absent)
    rules.set_attr(pyseccomp.Attr.CTL_NNP, 0)  # sudo must work
    rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    for name in _ALLOWED.split():
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
            rules.add_rule(allow, name)
    rules.add_rule(allow, "clone", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _NAMESPACE_FLAGS, 0))
    for value in _PERSONALITIES:
        rules.add_rule(allow, "personality", _is(0, value))
    # As on a host with leases turned off. A capture opens the guest's files, which breaks a lease.
    rules.add_rule(allow, "fcntl", pyseccomp.Arg(1, pyseccomp.NE, fcntl.F_SETLEASE))
    rules.add_rule(pyseccomp.ERRNO(errno.EINVAL), "fcntl", _is(1, fcntl.F_SETLEASE))
    _add_sockets(rules)
    return rules


def _add_sockets(rules: pyseccomp.SyscallFilter) -> None:
    """Asking for a rare protocol would make the host load its module. Nor can CRIU carry one."""

    def rule(action: int, *conditions: pyseccomp.Arg) -> None:
        rules.add_rule(action, "socket", *conditions)

    allow, no_protocol = pyseccomp.ALLOW, pyseccomp.ERRNO(errno.EPROTONOSUPPORT)
    rules.add_rule(allow, "socketpair", _is(0, socket.AF_UNIX))
    rule(allow, _is(0, socket.AF_UNIX))
    for family in _is(0, socket.AF_INET), _is(0, socket.AF_INET6):
        for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
            rule(
                allow, family, pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _SOCKET_TYPE, kind), _is(2, 0)
            )
        for protocol in _IP_PROTOCOLS:
            rule(allow, family, _is(2, protocol))
        rule(no_protocol, family, pyseccomp.Arg(2, pyseccomp.GT, max(_IP_PROTOCOLS)))
    for protocol in _NETLINK_PROTOCOLS:
        rule(allow, _is(0, socket.AF_NETLINK), _is(2, protocol))
    # The answers of a kernel built without them, which are all that sudo and PAM accept.
    rule(no_protocol, _is(0, socket.AF_NETLINK), _is(2, _NETLINK_AUDIT))
    rule(pyseccomp.ERRNO(errno.EAFNOSUPPORT), pyseccomp.Arg(0, pyseccomp.GT, socket.AF_NETLINK))


def _is(argument: int, value: int) -> pyseccomp.Arg:
    return pyseccomp.Arg(argument, pyseccomp.EQ, value)
