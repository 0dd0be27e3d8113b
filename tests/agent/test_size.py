"""Every copy of a sandbox restores the agent, so what it holds is budgeted."""

import ast
import os
import subprocess
from pathlib import Path

from keiki.toolchain import RUNTIME_MOUNT

MODULES = {
    *("__future__", "_ctypes", "_json", "_posixsubprocess", "_socket", "_struct", "errno"),
    *("fcntl", "resource", "gc", "select", "time"),
}
LIST_IMPORTS = """
import os, sys
before = set(sys.modules)
import keiki.guest.main, keiki.guest.inotify
print(sorted(name for name in set(sys.modules) - before if not name.startswith("keiki")))
"""


def test_the_import_budget(images):
    runtime = images.runtime
    argv = [word.replace(RUNTIME_MOUNT, str(runtime.root)) for word in runtime.argv[:-1]]
    listing = subprocess.check_output([*argv, LIST_IMPORTS], env=runtime.environment, text=True)
    assert set(ast.literal_eval(listing)) <= MODULES


async def test_an_idle_copy_holds_little(guest):
    process = Path(f"/proc/{guest.machine.pid}")
    assert len(os.listdir(process / "task")) == 1
    assert len(os.listdir(process / "fd")) <= 9
    assert len((process / "maps").read_text().splitlines()) <= 64
    assert guest.machine.berth.cgroup.memory().private < 3 << 20


async def test_calls_leave_no_descriptor_behind(guest):
    agent, descriptors = guest.agent, Path(f"/proc/{guest.machine.pid}/fd")
    before = len(os.listdir(descriptors))
    await guest.shell("head -c 9000000 /dev/zero > /tmp/file", stdin=True)
    (await agent.read_file("/tmp/file")).close()
    (await agent.watch("/tmp", recursive=True)).close()
    await agent.write_file("/tmp/other", bytes(2 << 20))
    await agent.ping()
    assert len(os.listdir(descriptors)) == before
