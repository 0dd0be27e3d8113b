"""The examples, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from keiki import Sandbox
from tests.client import postgres_files

EXAMPLES = Path(__file__).parents[2] / "examples"
PYTEST = ("-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider")
PLUGINS = ("-p", "keiki.client.pytest_plugin", "-p", "xdist")


def python(*arguments, cwd=EXAMPLES, status=0):
    """Its output. It must leave no sandbox and no snapshot."""
    before = {node.id for node in Sandbox.lineage(disk=False)}
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, "-B", *arguments]
    done = subprocess.run(argv, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert {node.id for node in Sandbox.lineage(disk=False)} <= before
    return done.stdout


def test_best_of_n(server):
    output = python("best_of_n.py")
    assert re.findall(r"candidate \d (\w+)", output) == ["failed", "succeeded", "succeeded"]
    assert "\n+from statistics import median\n" in output
    assert output.endswith("after the promotion: 0 wrong\n")


def test_tree_search(server):
    assert re.search(r"(\w{4}) won\nthe way out: \1\n", python("tree_search.py"))


def test_rl_rollouts(server):
    rewards = [float(line.split()[-1]) for line in python("rl_rollouts.py").splitlines()]
    assert len(rewards) == 4 and rewards[-1] > rewards[0] + 2


def test_postgres_per_test(server):
    with Sandbox.create() as sandbox, postgres_files.ensure().open("rb") as tar:
        sandbox.files.write("/tmp/files.tar", tar)
        sandbox.commands.run("tar -C / -xf /tmp/files.tar && rm /tmp/files.tar", user="root")
        sandbox.create_snapshot("postgres")
    try:
        assert "4 passed" in python(*PYTEST, *PLUGINS, "postgres_per_test")
    finally:
        Sandbox.delete_snapshot("postgres")


STACKS = """
from keiki.client.pytest_plugin import forked

def note(name):
    with open("warmed", "a") as file:
        print(name, file=file)

@forked()
def good(sandbox):
    note("good")
    sandbox.files.write("state", "warm")

@forked()
def bad(sandbox):
    note("bad")
    sandbox.commands.run("exit 7")
"""
TESTS = """
import pytest

@pytest.mark.parametrize("n", range(6))
def test_good(good, n):
    assert good.files.read("state") == "warm"
    good.files.write("state", "used")

@pytest.mark.parametrize("n", range(3))
def test_bad(bad, n):
    pass
"""


def test_the_plugin_warms_once_under_xdist_even_if_that_fails(server, tmp_path):
    (tmp_path / "conftest.py").write_text(STACKS)
    (tmp_path / "test_stacks.py").write_text(TESTS)
    output = python(*PYTEST, *PLUGINS, "--rootdir=.", "-n", "2", cwd=tmp_path, status=1)
    assert "6 passed, 3 errors" in output and "Warming 'bad' failed earlier" in output
    assert sorted((tmp_path / "warmed").read_text().split()) == ["bad", "good"]
