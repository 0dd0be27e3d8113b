"""E2B's npm SDK, driven by js/sdk.test.mjs."""

import subprocess
from pathlib import Path

PROJECT = Path(__file__).with_name("js")


def test_the_npm_sdk_works_unchanged(server):
    assert (PROJECT / "node_modules/e2b").is_dir(), "scripts/test installs the npm SDK"
    argv = ["node", "--test", "--test-reporter=tap", "sdk.test.mjs"]
    done = subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "# pass 4\n" in done.stdout
