"""Faults that users of other sandboxes have met after a fork."""

import asyncio
import json
import platform
import re
import time

import pytest
from e2b import CommandExitException

from keiki.core.agent import Command, TerminalSize
from tests.e2b.support import forks_of, output
from tests.fidelity.driver import PROGRAMS
from tests.harness import eventually, wait_until

GIT = "git -c user.name=a -c user.email=a@localhost"
CLOCKS = """
import time
while 1:
    input()
    print([time.time(), time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)])
"""


async def test_files_that_were_just_unpacked_are_the_same_in_a_copy(box):
    await box.put("tree.py")
    await box.sh("cp -r /usr/include/asm-generic repo")
    await box.sh(f"cd repo; git init -q; git add .; {GIT} commit -m.")
    await box.sh("python3 tree.py make; sudo rm /etc/issue; sudo tar --xattrs -xpf tree.tar")
    (copy,) = await box.fork()
    listing = await box.sh("python3 tree.py list tree")
    assert len(listing.splitlines()) == 5000
    assert await copy.sh("python3 tree.py list tree") == listing
    assert await copy.sh("test ! -e /etc/issue; git -C repo status --porcelain") == ""


async def test_hard_links_of_the_template_stay_one_file(box):
    names = "/usr/bin/perlbug /usr/bin/perlthanks"
    assert await box.sh(f"stat -c %h {names}") == "2\n2"
    for generation in range(3):
        await box.sh(f"echo {generation} > /usr/bin/perlbug", "root")
        (box,) = await box.fork()
        assert await box.sh(f"cat {names}") == f"{generation}\n{generation}"


async def test_dev_shm_is_carried_as_files_and_not_through_the_dump(box):
    digest = await box.sh("head -c 64M /dev/urandom | tee /dev/shm/data | cksum")
    checkpoint = await box.capture()
    assert sum(file.lstat().st_size for file in checkpoint.images.iterdir()) < 16 << 20
    copy = await box.boxes.start(checkpoint)
    checkpoint.release()
    assert await copy.sh("cksum < /dev/shm/data") == digest


async def test_nothing_that_is_drawn_from_the_kernel_repeats(box):
    # The agent's Python has a C library that is new enough to use the vDSO for it.
    await box.serve_bare(PROGRAMS / "draws.py")
    await box.ask("")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 11):
        await box.sh("grep 'VmFlags.* dp' /proc/$(pgrep -f 'uuid[4]')/smaps", "root")
    family = [box, *await box.fork(20)]
    drawn_at = {}
    for log in await asyncio.gather(*(member.ask("") for member in family)):
        for when, *values in log:
            for value in values:
                assert drawn_at.setdefault(value, when) == when
    assert len(drawn_at) > 2 * len(family)


async def test_openssl_reseeds_and_a_programs_own_generator_goes_on(box):
    await box.put("dialogue.py", "generators.py")
    await box.spawn("exec python3 generators.py")
    await box.ask("")
    copy, sibling = await box.fork(2)
    family = box, copy, sibling, *await copy.fork()
    plain, *of_openssl = zip(*[await member.ask("") for member in family], strict=True)
    assert len(set(plain)) == 1
    assert [len(set(drawn)) for drawn in of_openssl] == [len(family)] * 3


async def test_clocks_after_a_wait(box):
    await box.spawn(f"exec python3 -uc '{CLOCKS}'")
    for _ in range(2):
        started = time.time()
        _, *before = await box.ask("")
        checkpoint = await box.capture()
        waited_until = time.time() + 0.3
        await eventually(lambda until=waited_until: time.time() > until)
        box = await box.boxes.start(checkpoint)
        checkpoint.release()
        wall, *after = await box.ask("")
        assert waited_until < wall < (now := time.time())
        for earlier, later in zip(before, after, strict=True):
            assert 0 < later - earlier < now - started - 0.3


async def use_a_terminal_across_a_fork(box, *argv):
    async def shown_after(member, keys, text):
        async with await member.agent.attach("terminal") as stream:
            await member.agent.send_input("terminal", keys)
            screen = b""
            while text not in screen:
                screen += (await asyncio.wait_for(anext(stream), 60)).data

    async def use(member, columns):
        await shown_after(member, b"\x03", b"ready>")
        await shown_after(member, b"half a line\x03", b"ready>")
        await member.agent.resize("terminal", TerminalSize(cols=columns, rows=30))
        resized = f"until stty size | grep -qw {columns}; do sleep .02; done"
        await shown_after(member, f"{resized}; echo $kept-$?\n".encode(), b"value-0")

    size = TerminalSize(cols=80, rows=24)
    (await box.agent.start(Command(argv, {"TERM": "xterm"}, terminal=size, tag="terminal"))).close()
    await shown_after(box, b"kept=value; PS1=ready'>'\n", b"ready>")
    await box.agent.send_input("terminal", b"PS1=ready'>'; clear; sleep 600\n")
    await box.until("pgrep -x sleep")
    family = [box, *await box.fork(2)]
    await asyncio.gather(*(use(member, 100 + n) for n, member in enumerate(family)))


async def test_a_shell_on_a_terminal(box):
    await use_a_terminal_across_a_fork(box, "bash", "-i")


@pytest.mark.heavy
async def test_a_shell_in_tmux(heavy_box):
    await use_a_terminal_across_a_fork(heavy_box, "tmux")


def test_a_copy_gives_the_rest_of_a_commands_output_once_and_its_exit(sandbox):
    script = "seq 50; until [ -e go ]; do sleep 0.01; done; seq 51 100; exit 7"
    command = sandbox.commands.run(script, background=True)
    events, seen = iter(command), ""
    while not seen.endswith("50\n"):
        seen += next(events)[0]
    (copy,) = forks_of(sandbox, 1)
    copy.files.write("go", "")
    wait_until(lambda: not copy.commands.list())
    with pytest.raises(CommandExitException) as ended:
        copy.commands.connect(command.pid).wait()
    assert ended.value.exit_code == 7
    assert ended.value.stdout.split() == [str(number) for number in range(51, 101)]


def test_a_copy_can_tell_which_it_is_and_its_hook_runs_once(sandbox):
    def identity(member):
        return json.loads(member.files.read("/run/keiki/identity.json"))

    hook = "#!/bin/sh\necho $(id -u) $E2B_SANDBOX_ID >> /tmp/forks\n"
    sandbox.files.write("/etc/keiki/on-fork", hook, user="root")
    sandbox.commands.run("sudo chmod +x /etc/keiki/on-fork; sudo touch /tmp/forks")
    copies = forks_of(sandbox, 2)
    for index, copy in enumerate(copies):
        expected = {"sandbox_id": copy.sandbox_id, "forked_from": sandbox.sandbox_id}
        assert identity(copy).items() >= {**expected, "index": index, "generation": 1}.items()
        wait_until(lambda copy=copy: copy.files.read("/tmp/forks"))
        copy.pause()
        assert output(copy.connect(), "cat /tmp/forks") == f"0 {copy.sandbox_id}\n"
    assert (identity(sandbox)["generation"], identity(sandbox)["forked_from"]) == (0, None)
    assert sandbox.files.read("/tmp/forks") == ""
