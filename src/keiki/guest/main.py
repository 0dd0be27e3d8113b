"""PID 1 of a sandbox.

Every fork restores this process, so its size is paid a hundred times over. The package imports
little beyond `os` and built-in modules, and a test holds it to that list.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import os

from keiki.guest import heap, loop
from keiki.guest.files import Files
from keiki.guest.identity import Sandbox
from keiki.guest.link import Link
from keiki.guest.processes import Processes
from keiki.guest.service import Service
from keiki.guest.spawn import become_root, reap
from keiki.guest.upload import remove_stale_uploads
from keiki.guest.watch import Watchers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from keiki.guest.session import Call, Operation


async def _ping(call: Call) -> None:
    pass


def _operations() -> dict[str, Operation]:
    sandbox = Sandbox()
    processes = Processes(sandbox)
    watchers = Watchers(sandbox)
    files = Files(sandbox, watchers)
    service = Service(sandbox)

    async def adopt(call: Call, **arguments: Any) -> object:
        return await sandbox.adopt(call, **arguments) | {"service_seq": service.next_seq}

    return {
        "adopt": adopt,
        "trust": sandbox.trust.replace,
        "ping": _ping,
        "process.start": processes.start,
        "process.attach": processes.attach,
        "process.wait": processes.wait,
        "process.list": processes.list,
        "process.input": processes.input,
        "process.signal": processes.signal,
        "process.resize": processes.resize,
        "file.read": files.read,
        "file.write": files.write,
        "file.unpack": files.unpack,
        "file.stat": files.stat,
        "file.list": files.list,
        "file.make_dir": files.make_dir,
        "file.move": files.move,
        "file.remove": files.remove,
        "watch.stream": watchers.watch,
        "watch.create": watchers.create,
        "watch.poll": watchers.poll,
        "watch.delete": watchers.delete,
        "service.configure": service.configure,
        "service.start": service.start,
        "service.stop": service.stop,
        "service.status": service.status,
        "service.logs": service.logs,
    }


def _handle_signals() -> None:
    # The kernel gives PID 1 no signal from its own namespace unless it has a handler, and a
    # child inherits what is ignored or blocked. So the default is right for nearly all of them.
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # `spawn` restores these two.
        _signal.signal(number, _signal.SIG_IGN)
    wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)

    def reap_some() -> None:
        os.read(wakeups, 4096)
        # A fork bomb makes orphans without end, and the daemon still wants answers.
        if all(reap() for _ in range(64)):
            _signal.raise_signal(_signal.SIGCHLD)

    loop.on_readable(wakeups, reap_some)


def main() -> None:
    os.umask(0o022)
    os.chdir("/")
    become_root()
    heap.keep_freed_chunks()
    _handle_signals()
    remove_stale_uploads()
    Link(_operations())
    # A collection writes to every object that it visits, which would unshare their pages.
    gc.collect()
    gc.freeze()
    loop.run()
