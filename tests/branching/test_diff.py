"""Diffs of real sandboxes. Patches are checked by git."""

import random
import shlex

import pytest
from e2b import NotFoundException, SandboxException

from keiki import Sandbox
from tests.branching.support import fork, kinds, run
from tests.durability.support import pool
from tests.harness import wait_until

SETUP = """
mkdir -p repo/{old,moved/deep,again} && cd repo
for name in same edited gone touched mode linked old/a moved/deep/b again/c again/d; do
  echo $name >$name
done
ln linked twin; ln -s same link; truncate -s 200G sparse; head -c 3M /dev/urandom >big; cp big big2
"""
CHANGE = r"""
cd repo
touch -r edited /tmp/time; echo EDITED >edited; touch -r /tmp/time edited; rm /tmp/time
touch touched sparse big2; cp same copy; mv copy same; chmod +x mode; echo more >>linked
rm -r gone old again; mkdir again empty; echo again/c >again/c; mv moved there; ln -sfn /etc link
printf 'other bytes' | dd of=big bs=1 seek=2000000 conv=notrunc 2>/dev/null
mkfifo pipe; echo >$'caf\xe9'
"""
EXPECTED = {
    **dict.fromkeys(["edited", "mode", "linked", "twin", "link", "big"], "modified"),
    **dict.fromkeys(["gone", "old/a", "again/d", "moved/deep/b"], "deleted"),
    **dict.fromkeys(["empty/", "there/deep/b", r"caf\xe9"], "added"),
}
REPO = "/home/user/repo"


def inside(changes):
    return {path.removeprefix(f"{REPO}/"): kind for path, kind in kinds(changes).items()}


def test_only_real_changes_are_listed(sandbox):
    assert sandbox.diff() == []
    run(sandbox, SETUP)
    snapshot = sandbox.create_snapshot()
    copy, sibling = sandbox.fork(300, 2, envs={"A": "b"})
    assert copy.diff() == [] and copy.patch() == b""
    run(copy, CHANGE)
    run(sandbox, "echo later >repo/later")
    assert inside(copy.diff()) == inside(copy.diff(against=snapshot)) == EXPECTED
    assert inside(copy.diff(against=sibling)) == EXPECTED
    assert inside(copy.diff(against=sandbox)) == EXPECTED | {"later": "deleted"}
    assert inside(copy.diff(f"{REPO}/again/")) == {"again/d": "deleted"}
    assert inside(copy.diff(f"{REPO}/edited")) == {"edited": "modified"}
    excluded = ["[b-m]*", "again", "there/deep", "twin"]
    assert inside(copy.diff(REPO, exclude=excluded)) == {"old/a": "deleted"}
    with pytest.raises(NotFoundException, match="follows no symbolic link"):
        copy.diff(f"{REPO}/link/passwd")
    with pytest.raises(NotFoundException, match="No sandbox or snapshot"):
        copy.diff(against="nothing")
    with pytest.raises(SandboxException, match="must be absolute"):
        copy.diff("/home/../etc")

    run(copy, "echo 1 >>repo/sparse")
    with pytest.raises(SandboxException, match=r"at most 128 MiB.*sparse"):
        copy.patch()
    copy.pause()
    sandbox.kill()
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert inside(Sandbox.diff(copy.sandbox_id)) == EXPECTED | {"sparse": "modified"}


def test_what_keiki_writes_is_left_out_but_not_the_users_lines(server):
    rules = {"api.example": [{"transform": {"headers": {"X-Key": "1"}}}]}
    sandbox = Sandbox.create(
        network={"allow_out": ["api.example"], "deny_out": ["0.0.0.0/0"], "rules": rules}
    )
    copy = fork(sandbox, allow_internet_access=False)
    assert sandbox.diff() == copy.diff() == []
    run(copy, "echo 192.0.2.1 db >>/etc/hosts", user="root")
    assert kinds(copy.diff()) == {"/etc/hosts": "modified"}
    assert copy.patch("/etc").count(b"\n+") == 2


def test_the_fork_point_outlives_flattening(sandbox):
    run(sandbox, "mkdir -p a/b; echo 1 >a/b/kept; echo 1 >a/b/gone")
    copy = fork(sandbox)
    sandbox.kill()
    run(copy, "rm a/b/gone; mv a/b a/c")
    expected = {"a/b/gone": "deleted", "a/b/kept": "deleted", "a/c/kept": "added"}
    for number in range(20):  # Each diff captures a layer.
        copy.files.write(f"new{number}", "")
        expected[f"new{number}"] = "added"
        assert kinds(copy.diff()) == {f"/home/user/{path}": kind for path, kind in expected.items()}
    copy.pause()
    assert len(copy.connect().diff()) == len(expected)


@pytest.mark.parametrize("beneath", [1, 11])
def test_flattening_keeps_a_large_layer_that_both_sides_have_apart(server, sandbox, beneath):
    """A diff reads the layers that its sides do not share."""

    def add_layers(sandbox, count):
        for number in range(count):
            sandbox.files.write(f"{sandbox.sandbox_id}/{number}", "")
            sandbox.diff()

    def layers_with(*paths):
        tops = (pool(server) / "l").glob("*/f/home/user")
        return [top for top in tops if all((top / path).exists() for path in paths)]

    add_layers(sandbox, beneath)
    large = f"large{beneath}"
    run(sandbox, f"mkdir {large}; touch {large}/{{1..1000}}")
    copy = fork(sandbox)
    add_layers(copy, 24)
    first, second = (f"{copy.sandbox_id}/{number}" for number in (0, 1))
    wait_until(lambda: layers_with(first, second), "the copy's layers to be merged")
    assert layers_with(large) and not layers_with(large, first)
    assert len(copy.diff()) == 24
    assert run(fork(copy), f"ls {large} | wc -l; ls {sandbox.sandbox_id} | wc -l").split() == [
        "1000",
        str(beneath),
    ]


NAMES = ["a", "b", "c d", 'q"\\', "new\nline", "é", "-x", "tab\t", "end "]
LISTING = "find . -path ./.git -prune -o ! -type d -printf '%p %y %m %l\\n' -type f -exec md5sum {} \\; | sort"  # noqa: E501


def churn(chance, steps):
    def path():
        return shlex.quote("./" + "/".join(chance.choices(NAMES, k=chance.randint(1, 2))))

    forms = [
        "seq {n} >{p}",
        "seq {n} >{p}",
        "printf '{n}\\r\\n\\0' >{p}",
        "[ -f {p} -a ! -L {p} ] && printf {n} >>{p}",
        ": >{p}",
        "rm -r {p}",
        "rm -rf {p}; mkdir {p} && seq {n} >{p}/a",
        "[ -f {p} -a ! -L {p} ] && chmod +x {p}",
        "rm -rf {p}; ln -s /nowhere/{n} {p}",
        "mv -T {p} {q}",
        "mv -T {p} {q}",
    ]
    lines = (
        chance.choice(forms).format(p=path(), q=path(), n=chance.randint(0, 40))
        for _ in range(steps)
    )
    return (
        "cd repo; {\n"
        + "\n".join(lines)
        + "\n} 2>/dev/null; find . -mindepth 1 -type d -empty -delete"
    )


@pytest.mark.parametrize("seeds", [3, pytest.param(60, marks=pytest.mark.heavy)])
def test_git_turns_one_sibling_into_the_other(sandbox, seeds):
    run(sandbox, "mkdir repo")
    for seed in range(seeds):
        chance = random.Random(seed)
        run(sandbox, churn(chance, 40))
        one, other = sandbox.fork(300, 2)
        run(one, churn(chance, 25))
        run(other, churn(chance, 25) + "; mkdir -p .git; echo >.git/left-out")
        one.files.write("patch", patch := other.patch(REPO, against=one))
        assert patch
        applied = run(one, f"cd repo; git apply --whitespace=nowarn ../patch && {LISTING}")
        assert applied == run(other, f"cd repo; {LISTING}"), seed
        assert one.patch(REPO, against=other) == b""
        one.kill()
        other.promote()
        run(sandbox, "rm -r repo/.git")
