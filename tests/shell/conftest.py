import subprocess

import pytest

from tests.harness.server import KEIKI


@pytest.fixture
def cli(server):
    """Runs `keiki`, which finds the shared server by the environment. Gives stdout as text."""

    def run(*words, status=0, input=b"", raw=False, **options):
        argv = [*KEIKI, *map(str, words)]
        done = subprocess.run(argv, input=input, capture_output=True, timeout=120, **options)
        assert done.returncode == status, done.stderr.decode()
        assert b"Traceback" not in done.stderr
        return done if raw else (done.stderr if status else done.stdout).decode().strip()

    return run
