"""E2B's npm SDK, driven by js/sdk.test.mjs, and its CLI."""

import os
import subprocess
from pathlib import Path

PROJECT = Path(__file__).with_name("js")


def test_the_npm_sdk_works_unchanged(server):
    assert (PROJECT / "node_modules/e2b").is_dir(), "scripts/test installs the npm SDK"
    argv = ["node", "--test", "--test-reporter=tap", "sdk.test.mjs"]
    done = subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "# pass 4\n" in done.stdout


def test_the_cli_works_unchanged(server, tmp_path):
    def e2b(*arguments, stdin=""):
        argv = [PROJECT / "node_modules/.bin/e2b", "sandbox", *arguments]
        env = {**os.environ, "HOME": str(tmp_path), "NO_UPDATE_NOTIFIER": "1"}
        done = subprocess.run(
            argv, input=stdin, env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    sandbox_id = e2b("create", "base", "--detach").strip()
    assert sandbox_id in e2b("list")
    assert e2b("exec", sandbox_id, "--", "rev", stdin="depip\n") == "piped\n"
    assert "piped" in e2b("logs", sandbox_id)
    e2b("kill", sandbox_id)
    assert sandbox_id not in server.sandbox_ids()
