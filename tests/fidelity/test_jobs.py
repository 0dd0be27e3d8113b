"""Jobs that are forked in mid-run finish properly in the source and in every copy."""

import asyncio

import pytest

from tests.fidelity.driver import three_generations

MAKEFILE = b"""
OBJECTS = $(patsubst %.c,%.o,$(wildcard *.c))
sum: $(OBJECTS)
\t$(CC) -o $@ $^
%.o: %.c
\t$(CC) -c $<
\techo $@ >> built
\tuntil [ $$(wc -l < built) -le $$(cat allowed) ]; do sleep 0.02; done
"""
SOURCES = r"""
for n in $(seq 11); do
    echo "extern int sum; __attribute__((constructor)) void add$n(void) { sum += $n; }" > part$n.c
done
echo 'int sum; int main(void) { __builtin_printf("%d", sum); }' > main.c
"""
TESTS = b"""
import pathlib, time, pytest

@pytest.mark.parametrize("number", range(12))
def test_step(number, tmp_path, capfd):
    print(number)
    with open(tmp_path / "half", "w") as file, open("built", "a") as log:
        print("first", file=file, flush=True)
        print(number, file=log, flush=True)
        while number >= int(pathlib.Path("allowed").read_text()):
            time.sleep(0.02)
        print("second", file=file)
    assert (tmp_path / "half").read_text() == "first\\nsecond\\n"
    assert capfd.readouterr().out == f"{number}\\n"
"""
MIRROR = "http://127.0.0.1:8000/"
PARTS = "part0 part1 part2 part3"


async def allow(box, steps):
    await box.sh(f"echo {steps} > next; mv next allowed")


async def fork_in_steps(box):
    """Each generation is forked while the job is busy with the steps that it was just allowed."""
    family = [box]
    for steps in 2, 4, 6:
        await family[-1].until(f"test $(cat built | wc -l) -ge {steps - 1}")
        await allow(family[-1], steps)
        family += await family[-1].fork()
    for member in family:
        await allow(member, 99)
    await asyncio.gather(*(member.finish() for member in family))
    return family


async def start_mirror(box):
    await box.put("mirror.py")
    await box.sh("python3 mirror.py > /dev/null 2>&1 &")
    await box.until("test -e mirror/ready")


async def test_make_in_mid_build(box):
    await box.agent.write_file("Makefile", MAKEFILE)
    await box.sh(SOURCES)
    await allow(box, 0)
    await box.spawn("make -j3")
    for member in await fork_in_steps(box):
        assert await member.sh("./sum; echo; wc -l < built; sort -u built | wc -l") == "66\n12\n12"


@pytest.mark.heavy
async def test_pytest_in_mid_run(heavy_box):
    await heavy_box.agent.write_file("test_steps.py", TESTS)
    await allow(heavy_box, 0)
    await heavy_box.spawn("pytest-3 test_steps.py > report")
    for member in await fork_in_steps(heavy_box):
        assert " 12 passed " in await member.sh("tail -1 report")


async def test_pip_in_mid_install(box):
    async def finish(member):
        await member.sh("touch /tmp/download")
        await member.finish()
        check = "import base64, random, part2; print(base64.b64decode(part2.DATA)"
        check += " == random.Random(2).randbytes(300_000))"
        assert await member.sh(f"python3 -c '{check}'") == "True"

    await start_mirror(box)
    await box.spawn(f"pip install --retries 0 --timeout 600 --no-index -f {MIRROR} {PARTS}")
    await box.until("test -e /tmp/downloading")
    family = await three_generations(box, lambda member: member.agent.ping(), width=1)
    await asyncio.gather(*map(finish, family))


async def test_apt_in_mid_install(box):
    async def finish(member):
        await member.sh("touch /tmp/download /tmp/configure")
        await member.finish()
        await member.sh(f"for n in {PARTS}; do cmp /opt/$n mirror/$n/opt/$n; done")
        assert await member.sh(f"dpkg-query -Wf '${{db:Status-Abbrev}}' {PARTS}") == "ii ii ii ii"

    await start_mirror(box)
    await box.sh(f"echo deb [trusted=yes] {MIRROR} ./ > /etc/apt/sources.list", "root")
    await box.spawn(f"sudo apt-get update; sudo apt-get install -y {PARTS}")
    await box.until("test -e /tmp/downloading")
    (child,) = await box.fork()
    await child.sh("touch /tmp/download")
    await child.until("test -e /tmp/configuring")
    (grandchild,) = await child.fork()
    (youngest,) = await grandchild.fork()
    assert "Could not get lock" in await youngest.sh("sudo apt-get check 2>&1 || true")
    await asyncio.gather(*map(finish, [box, child, grandchild, youngest]))


async def test_tail_follows_a_log_by_name_also_through_a_rotation(box):
    async def log_a_line(member):
        member.told.append(f"{member.name}x{len(member.told)}")
        await member.sh(f"echo {member.told[-1]} >> log")
        await member.until(f"grep -q {member.told[-1]} seen")

    await box.spawn("touch log; exec tail -s 0.01 --max-unchanged-stats=0 -n +1 -F log > seen")
    for member in await three_generations(box, log_a_line, width=1):
        assert (await member.sh("cat seen")).split() == member.told
        await member.sh("mv log log.1")
        await log_a_line(member)
        assert (await member.sh("cat seen")).split() == member.told
