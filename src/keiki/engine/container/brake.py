"""Stops every machine the moment that the host is about to run out of memory.

Guests can fill a reserve in less time than the event loop takes to notice, or than a thread may
wait for the interpreter's lock. So a process of its own, brake_watch.py, freezes them.
"""

import asyncio
import json
import logging
import socket
import subprocess
import sys
from collections.abc import Callable

from keiki.engine.container.cgroups import Cgroup

_RESTART_SECONDS = 1

_log = logging.getLogger(__name__)


class Brake:
    def __init__(self, top: Cgroup, on_short: Callable[[], None]) -> None:
        """No machine runs from before `on_short` is called until it returns."""
        self._top = top
        self._on_short = on_short
        self._loop = asyncio.get_running_loop()
        self._restart: asyncio.TimerHandle | None = None
        self._start()

    def close(self) -> None:
        if self._restart:
            self._restart.cancel()
            return
        self._loop.remove_reader(self._channel)
        self._channel.close()
        self._process.kill()
        self._process.wait()
        self._top.thaw()

    def _start(self) -> None:
        channel, theirs = socket.socketpair()
        group = json.dumps({"folders": self._top.folders, "unified": self._top.unified})
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__name__}_watch", group],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._channel, self._restart = channel, None
        self._loop.add_reader(channel, self._take_over)

    def _take_over(self) -> None:
        try:
            if self._channel.recv(4096):
                self._on_short()
            else:
                _log.warning("The process that watches the memory has died, and is started again")
                self.close()
                self._restart = self._loop.call_later(_RESTART_SECONDS, self._start)
        finally:
            self._top.thaw()
