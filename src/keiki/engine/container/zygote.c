/* Preloaded into an unmodified criu, this turns it into a fork server that holds a checkpoint's
 * anonymous memory. A restore forked from it moves those pages into place instead of reading
 * them, so the kernel shares them copy-on-write. zygote.py is the other end and makes every
 * decision; the structures here mirror its own. */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE /* it would define read */
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/sched.h>
#include <linux/securebits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096ul
#define HUGE_PAGE (2ul << 20)
#define ARENA_SIZE (16ul << 40) /* regions lie in the second or third such stretch of addresses */
#define MAX_COPIERS 8
#define MAX_FDS 16
#define MAX_ROWS 4096
#define CHANNEL 3 /* where criu is told to find its socket */
#define TERMINAL_READ 16384
#define RESTART_UNLESS_HANDLED -514ull
#define RESTART_FROM_KERNEL_STATE -516ull
#define PAGEMAP_SCAN_REQUEST 0xC0606610ul
#define NFTABLES "/usr/lib/x86_64-linux-gnu/libnftables.so.1"
#define RW (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

enum { DERIVE, DUMP, RESTORE };
enum { DROP, READ_FILE, READ_SHARED, READ_OWNED };

struct request { uint64_t kind, plain, owner, locks_network; };
struct plan { uint64_t arena, regions, patches, steps, packs, running; };
struct region { uint64_t address, size, gap, inherit, inherit_size,
                lender, lent_offset, lent_size, first_patch, patches, placed; };
struct patch { uint64_t offset, size; };
struct step { uint64_t kind, region, offset, size, from, pid, compare; };
struct skip { uint64_t pid, start, end; };
struct task { uint32_t pid, descendants, first_region, regions, phase; }; /* in depth-first order */
struct ledger { uint64_t pid, moved, copied, rows;
                union { struct skip skip[MAX_ROWS]; struct task task[MAX_ROWS]; }; };

static struct region *regions;
static struct patch *patches;
static uint64_t region_count, patch_count;
static struct ledger *ledger;        /* shared with the daemon, for one dump or restore */
static int dumping;
static uint64_t premap, premap_size; /* where criu gathers this task's mappings */

/* libc's syscall, which this library replaces. */
static long kernel(long call, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(call) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return call < 0 && call > -4096 ? errno = -call, -1 : call;
}

static int within(uint64_t start, uint64_t size, uint64_t outer, uint64_t outer_size) {
    errno = EINVAL;
    return start >= outer && size <= outer_size && start - outer <= outer_size - size;
}

static void *map(uint64_t at, size_t size, int prot, int flags, int fd, off64_t offset) {
    return (void *)syscall(SYS_mmap, at, size, prot, flags, fd, offset);
}

static int move(uint64_t from, size_t size, uint64_t to, size_t new_size) {
    return mremap((void *)from, size, new_size, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

/* Loading */

static int fetch(const struct step *step, int fd, char *to, uint64_t done, size_t size) {
    struct iovec local = {to, size}, remote = {(void *)(step->from + done), size};
    errno = EIO;
    if (step->kind == READ_OWNED)
        return process_vm_readv(step->pid, &local, 1, &remote, 1, 0) == (ssize_t)size;
    return pread(fd, to, size, step->from + done) == (ssize_t)size;
}

struct stripe { const struct step *step; int fd; uint64_t first, end, stride; };

static int fetch_stripe(void *argument) {
    const struct stripe *s = argument;
    char *to = (char *)regions[s->step->region].address + s->step->offset;
    for (uint64_t done = s->first; done < s->end; done += s->stride)
        if (!fetch(s->step, s->fd, to + done, done, HUGE_PAGE)) return 1;
    return 0;
}

/* On several cores, by bare clones, since a real thread would leave its mark on libc for good. */
static int fetch_huge_pages(const struct step *step, int fd, uint64_t done, size_t size, char *stacks) {
    cpu_set_t cores;
    struct stripe stripes[MAX_COPIERS];
    size_t count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    int failed = 0, status;
    while (count > 1 && (count > MAX_COPIERS || count * 4 * HUGE_PAGE > size)) count--;
    for (size_t i = count; i-- > 0;) {
        stripes[i] = (struct stripe){step, fd, done + i * HUGE_PAGE, done + size, count * HUGE_PAGE};
        char *stack = stacks + (i + 1) * (HUGE_PAGE / MAX_COPIERS);
        if (!i || clone(fetch_stripe, stack, CLONE_VM, &stripes[i]) < 0)
            failed |= fetch_stripe(&stripes[i]);
    }
    while (waitpid(-1, &status, __WCLONE) > 0) failed |= status;
    errno = EIO;
    return !failed;
}

/* With `compare`, writes only the pages that differ, so the rest stay shared with the parent. */
static int fill(const struct step *step, int fd, char *scratch) {
    char *start = (char *)regions[step->region].address, differs[HUGE_PAGE / PAGE];
    for (uint64_t done = 0, size; done < step->size; done += size) {
        char *at = start + step->offset + done;
        size = HUGE_PAGE - (uint64_t)at % HUGE_PAGE;
        if (size > step->size - done) size = step->size - done;
        if (step->compare) {
            size_t changed = 0;
            if (!fetch(step, fd, scratch, done, size)) return 0;
            for (size_t i = 0; i < size; i += PAGE)
                changed += differs[i / PAGE] = memcmp(at + i, scratch + i, PAGE) != 0;
            if (changed < sizeof differs) {
                for (size_t i = 0; i < size; i += PAGE)
                    if (differs[i / PAGE]) memcpy(at + i, scratch + i, PAGE);
                continue;
            }
            madvise(at, size, MADV_DONTNEED);
        }
        if (size < HUGE_PAGE) {
            if (!fetch(step, fd, at, done, size)) return 0;
            continue;
        }
        if (!step->compare) size = (step->size - done) / HUGE_PAGE * HUGE_PAGE;
        /* Huge pages only while whole ones are filled: elsewhere they turn holes into memory. */
        madvise(start, regions[step->region].size, MADV_HUGEPAGE);
        if (!fetch_huge_pages(step, fd, done, size, scratch)) return 0;
        madvise(start, regions[step->region].size, MADV_NOHUGEPAGE);
    }
    return 1;
}

/* Turns the parent's regions into the plan's, in the other arena. */
static int load(int plan_fd, int pages_fd) {
    struct stat st;
    if (fstat(plan_fd, &st) || !within(0, sizeof(struct plan), 0, st.st_size)) return 0;
    struct plan *plan = map(0, st.st_size, PROT_READ, MAP_PRIVATE, plan_fd, 0);
    char *scratch = map(0, HUGE_PAGE, RW, ANONYMOUS, -1, 0), path[32];
    if (plan == MAP_FAILED || scratch == MAP_FAILED) return 0;
    struct region *planned = (void *)(plan + 1);
    region_count = (uint32_t)plan->regions, patch_count = (uint32_t)plan->patches;
    size_t tables = region_count * sizeof *regions + patch_count * sizeof *patches;
    struct step *steps = (void *)((char *)planned + tables);
    uint64_t *packs = (void *)(steps + (uint32_t)plan->steps);
    uint64_t old_arena = 3 * ARENA_SIZE - plan->arena, reading = 0;
    errno = EINVAL;
    if (plan->arena != ARENA_SIZE && old_arena != ARENA_SIZE) return 0;
    if ((char *)(packs + (uint32_t)plan->packs) != (char *)plan + st.st_size) return 0;
    if (!(regions = realloc(regions, tables + 1))) return 0;
    patches = (void *)((struct region *)memcpy(regions, planned, tables) + region_count);
    for (struct region *r = regions; r < regions + region_count; r++) {
        uint64_t start = r->address - r->gap, size = r->gap + r->size;
        if (!within(r->address, r->size, start, size) || !within(start, size, plan->arena, ARENA_SIZE) ||
            map(start, size, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED)
            return 0;
        if (r->inherit && !(within(r->inherit, r->inherit_size, old_arena, ARENA_SIZE) &&
                            move(r->inherit, r->inherit_size, r->address, r->size)))
            return 0;
    }
    /* While their gaps are mapped, small regions are one mapping and can share a huge page. */
    if (plan->packs) madvise((void *)plan->arena, ARENA_SIZE, MADV_HUGEPAGE);
    for (uint32_t i = 0; i < (uint32_t)plan->packs; i++)
        madvise((void *)(plan->arena + packs[i] % ARENA_SIZE), PAGE, MADV_POPULATE_WRITE);
    madvise((void *)plan->arena, ARENA_SIZE, MADV_NOHUGEPAGE);
    for (struct region *r = regions; r < regions + region_count; r++)
        if (r->gap && munmap((void *)(r->address - r->gap), r->gap)) return 0;
    munmap((void *)old_arena, ARENA_SIZE);
    for (struct step *s = steps; s < steps + (uint32_t)plan->steps; s++) {
        if (!within(s->region, 1, 0, region_count)) return 0;
        if (!within(s->offset, s->size, 0, regions[s->region].size)) return 0;
        if (s->kind == READ_SHARED && s->pid != reading) {
            snprintf(path, sizeof path, "/proc/%d/mem", (int)(reading = s->pid));
            close(pages_fd);
            if ((pages_fd = open(path, O_RDONLY)) < 0) return 0;
        }
        char *at = (char *)regions[s->region].address + s->offset;
        if (s->kind != DROP && fill(s, pages_fd, scratch)) continue;
        if ((s->kind != DROP && !plan->running) || madvise(at, s->size, MADV_DONTNEED)) return 0;
        madvise((void *)regions[s->region].address, regions[s->region].size, MADV_NOHUGEPAGE);
    }
    return !munmap(scratch, HUGE_PAGE) && !munmap(plan, st.st_size);
}

/* Serving */

static void be_root(void) { syscall(SYS_setresuid, -1, 0, -1); }

/* Descriptors: the channel, the ledger, then for a dump its UTS namespace, and for a restore its
 * mount namespace and cgroups. */
static int become_worker(const struct request *request, const int *fds, int count) {
    ledger = map(0, sizeof *ledger, RW, MAP_SHARED, fds[1], 0);
    if (ledger == MAP_FAILED) return 0;
    ledger->pid = getpid();
    if (count < 3 || setns(fds[2], 0)) return 0;
    if (request->kind == RESTORE) {
        /* Zygotes are spared by the OOM killer, as the daemon is. Root's write also sets the floor. */
        int score = open("/proc/self/oom_score_adj", O_WRONLY);
        if (score < 0 || write(score, "0", 1) != 1) return 0;
        for (int i = 3; i < count; i++)
            if (write(fds[i], "0", 1) != 1) return 0;
        if (unshare(CLONE_NEWCGROUP | CLONE_NEWUTS)) return 0;
    }
    /* The kernel counts a user namespace's inotify instances, queued signals and the like against
     * the effective user that made it. Give each sandbox its own, in place of root's. */
    if (request->owner) {
        if (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) || seteuid(request->owner)) return 0;
        setfsuid(0);
        prctl(PR_SET_DUMPABLE, 0);
    }
    if (request->kind == RESTORE) {
        madvise((void *)ARENA_SIZE, 2 * ARENA_SIZE, MADV_DONTFORK); /* see fork_task */
        pthread_atfork(NULL, NULL, be_root);
    }
    if (request->locks_network && !request->plain) dlopen(NFTABLES, RTLD_NOW | RTLD_GLOBAL);
    dumping = request->kind == DUMP;
    signal(SIGCHLD, SIG_DFL);
    return dup2(fds[0], CHANNEL) >= 0 && fcntl(CHANNEL, F_SETFD, 0) == 0 && dup2(1, 0) == 0;
}

static int receive(struct request *request, int *fds) {
    union { struct cmsghdr header; char room[CMSG_SPACE(MAX_FDS * sizeof(int))]; } control;
    struct iovec data = {request, sizeof *request};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(0, &message, 0) != sizeof *request || !CMSG_FIRSTHDR(&message)) return 0;
    size_t size = control.header.cmsg_len - CMSG_LEN(0);
    memcpy(fds, CMSG_DATA(&control.header), size);
    return size / sizeof(int);
}

/* Answers requests on standard input until the daemon closes it. Only workers return, into main. */
__attribute__((constructor)) static void serve(int argc, char **argv) {
    struct request request;
    int fds[MAX_FDS], count;
    if (argc < 2 || !getenv("KEIKI_ZYGOTE")) return;
    environ[0] = NULL;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_IGN);
    while ((count = receive(&request, fds)) >= 2) {
        if (fork() == 0) {
            if (request.kind == DERIVE) { /* descriptors: its socket, the plan, maybe the pages */
                int64_t pid = load(fds[1], count > 2 ? fds[2] : -1) ? getpid() : -errno;
                if (write(fds[0], &pid, sizeof pid) < 0 || pid < 0 || dup2(fds[0], 0)) _exit(1);
                syscall(SYS_close_range, 3, ~0u, 0);
                continue;
            }
            if (!become_worker(&request, fds, count)) _exit(1);
            syscall(SYS_close_range, CHANNEL + 1, ~0u, 0);
            if (!request.plain) return;
            execv(argv[0], argv);
            _exit(1);
        }
        while (count) close(fds[--count]);
    }
    _exit(0);
}

/* What criu calls */

void *gnutls_free; /* this library stands in for two that criu links: see jail.py */

/* The child that dumps the network namespace has only connection tracking left to save. Guests
 * have none, and walking the host's table to learn that takes longer than the rest of a dump. */
int socket(int domain, int type, int protocol) {
    if (dumping && domain == AF_NETLINK && protocol == NETLINK_NETFILTER && ledger->pid != (uint64_t)getpid())
        _exit(0);
    return syscall(SYS_socket, domain, type, protocol);
}

/* A dump takes /dev/tty for a device with no state: see terminals.py. */
int fstat64(int fd, struct stat64 *st) {
    int result = syscall(SYS_fstat, fd, st);
    if (dumping && !result && S_ISCHR(st->st_mode) && st->st_rdev == makedev(5, 0))
        st->st_rdev = makedev(1, 3);
    return result;
}

/* And it finds nothing unread in a terminal: see terminal_queues.py. */
ssize_t read(int fd, void *to, size_t size) {
    return dumping && size == TERMINAL_READ && isatty(fd) ? 0 : syscall(SYS_read, fd, to, size);
}

/* criu ends with EINTR, in the source too, each call that the kernel would resume from state of its
 * own. Have those made again that come to the same: a poll with no timeout, and a sleep that keeps
 * the time left in its own argument. */
static void make_restartable(pid_t thread, struct user_regs_struct *r) {
    uint64_t call = r->orig_rax, code;
    if (r->rax != RESTART_FROM_KERNEL_STATE) return;
    /* After an earlier stop, only "mov $call, %eax; syscall" still tells which it was. */
    if (call == SYS_restart_syscall && !syscall(SYS_ptrace, PTRACE_PEEKTEXT, thread, r->rip - 8, &code) &&
        (code & 0xFFFFFFFFFF00FF00) == 0x050F00000000B800)
        call = code >> 16 & 0xFF;
    if ((call == SYS_poll && (int)r->rdx < 0) || (call == SYS_nanosleep && r->rdi == r->rsi) ||
        (call == SYS_clock_nanosleep && r->rdx == r->r10))
        r->orig_rax = call, r->rax = RESTART_UNLESS_HANDLED;
}

long ptrace(enum __ptrace_request request, ...) {
    va_list rest;
    va_start(rest, request);
    pid_t thread = va_arg(rest, pid_t);
    void *address = va_arg(rest, void *);
    struct iovec *data = va_arg(rest, void *);
    va_end(rest);
    long word, peeks = request >= PTRACE_PEEKTEXT && request <= PTRACE_PEEKUSER;
    long result = syscall(SYS_ptrace, request, thread, address, peeks ? (void *)&word : data);
    if (peeks && !result) return errno = 0, word;
    if (dumping && !result && request == PTRACE_GETREGSET && address == (void *)NT_PRSTATUS &&
        data->iov_len == sizeof(struct user_regs_struct))
        make_restartable(thread, data->iov_base);
    return result;
}

uid_t geteuid(void) { return getuid(); } /* see become_worker */

static int apply_patches(const struct region *r) {
    if (!within(r->first_patch, r->patches, 0, patch_count) || mprotect((void *)r->placed, r->size, RW))
        return 0;
    for (struct patch *p = patches + r->first_patch; p < patches + r->first_patch + r->patches; p++) {
        if (!within(p->offset, p->size, 0, r->size)) return 0;
        memcpy((char *)r->placed + p->offset, (char *)r->address + p->offset, p->size);
    }
    return 1;
}

static void *place(uint64_t at, size_t size, int prot, int flags, uint64_t index) {
    if (!within(index, 1, 0, region_count) || regions[index].size != size ||
        !within(at, size, premap, premap_size))
        return MAP_FAILED;
    struct region *r = &regions[index];
    char *from = (char *)r->address, *to = (char *)(r->placed = at);
    size_t from_size = size;
    if (r->lent_size) { /* this task is a fork of the one that placed the lender */
        if (!within(r->lender, 1, 0, region_count) || !regions[r->lender].placed ||
            !within(r->lent_offset, r->lent_size, 0, regions[r->lender].size) || r->lent_size > size)
            return MAP_FAILED;
        from = (char *)regions[r->lender].placed + r->lent_offset, from_size = r->lent_size;
    }
    if (move((uint64_t)from, from_size, at, size)) {
        __atomic_add_fetch(&ledger->moved, 1, __ATOMIC_RELAXED);
    } else {
        static const char zeros[PAGE];
        if (map(at, size, RW, (flags & ~MAP_GROWSDOWN) | ANONYMOUS, -1, 0) == MAP_FAILED) return MAP_FAILED;
        for (size_t i = 0; i < from_size; i += PAGE)
            if (memcmp(from + i, zeros, PAGE)) memcpy(to + i, from + i, PAGE);
        __atomic_add_fetch(&ledger->copied, 1, __ATOMIC_RELAXED);
    }
    if (r->lent_size && !apply_patches(r)) return MAP_FAILED;
    return prot != RW && mprotect(to, size, prot) ? MAP_FAILED : to;
}

static const struct task *find_task(uint32_t pid) {
    for (struct task *t = ledger->task; t < ledger->task + ledger->rows % MAX_ROWS; t++)
        if (t->pid == pid) return t;
    return NULL;
}

static void advise(uint64_t first, uint64_t count, int advice) {
    if (within(first, count, 0, region_count))
        for (struct region *r = regions + first; r < regions + first + count; r++)
            madvise((void *)(r->placed ?: r->address), r->size, advice);
}

/* The new task inherits only the regions that it or its descendants will place or borrow. One that
 * the table lacks gets all that have yet to be placed. */
static long fork_task(const struct clone_args *how, size_t size) {
    const struct task *own = find_task(getpid()), *child = find_task(*(pid_t *)how->set_tid);
    if (!premap) own = NULL; /* criu's own pid is not one of the guest's */
    if (own && child) advise(own->first_region, own->regions, MADV_DONTFORK);
    madvise((void *)ARENA_SIZE, 2 * ARENA_SIZE, child ? MADV_DONTFORK : MADV_DOFORK);
    for (const struct task *t = child; t && t <= child + child->descendants; t++)
        advise(t->first_region, t->regions, MADV_DOFORK);
    if (child && within(child->first_region, child->regions, 0, region_count))
        for (struct region *r = regions + child->first_region, *end = r + child->regions; r < end; r++)
            if (r->lent_size) advise(r->lender, 1, MADV_DOFORK);
    long pid = kernel(SYS_clone3, (long)how, size, 0, 0, 0, 0);
    if (pid > 0 && own) advise(own->first_region, own->regions, MADV_DOFORK);
    return pid;
}

long syscall(long call, ...) {
    long a[6];
    va_list rest;
    va_start(rest, call);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    if (call == SYS_clone3 && region_count && ((struct clone_args *)a[0])->set_tid)
        return fork_task((void *)a[0], a[1]);
    return kernel(call, a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* The staging area starts where the task's largest region keeps its huge pages. */
static void *reserve(size_t size) {
    const struct task *own = find_task(getpid());
    uint64_t phase = own ? own->phase : 0;
    char *room = map(0, size + HUGE_PAGE, PROT_NONE, ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return room;
    size_t lead = (phase - (uint64_t)room) % HUGE_PAGE;
    munmap(room, lead);
    munmap(room + lead + size, HUGE_PAGE - lead);
    premap = (uint64_t)room + lead;
    premap_size = size;
    return room + lead;
}

/* staging.py names a region as a private mapping of no file, at the offset of its index. The
 * kernel refuses such a call, so a criu that bypassed this function would fail, not restore zeros. */
void *mmap64(void *at, size_t size, int prot, int flags, int fd, off64_t offset) {
    if (region_count && fd == -1 && (flags & MAP_FIXED) && !(flags & MAP_ANONYMOUS))
        return place((uint64_t)at, size, prot, flags, offset / PAGE);
    if (region_count && !at && prot == PROT_NONE && flags == (MAP_PRIVATE | MAP_ANONYMOUS))
        return reserve(size);
    return map((uint64_t)at, size, prot, flags, fd, offset);
}

static uint64_t owner_of_pagemap(int fd) {
    char link[32], path[64] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) < 0 ? 0 : atol(path + strcspn(path, "0123456789"));
}

/* A dump sees no pages in the areas that the daemon is about to load into a zygote. */
int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    struct { uint64_t size, flags, start, end, walk_end; } *scan = va_arg(rest, void *);
    va_end(rest);
    if (request == PAGEMAP_SCAN_REQUEST && dumping)
        for (struct skip *s = ledger->skip; s < ledger->skip + ledger->rows % MAX_ROWS; s++)
            if (s->start == scan->start && s->end == scan->end && s->pid == owner_of_pagemap(fd))
                return scan->walk_end = scan->end, 0;
    return syscall(SYS_ioctl, fd, request, scan);
}
