"""Real servers and engines for tests. The fixtures are in tests/conftest.py."""

from tests.harness.crucible import Crucible, ExecResult
from tests.harness.server import Server, keiki
from tests.harness.waiting import eventually, wait_until

__all__ = ["Crucible", "ExecResult", "Server", "eventually", "keiki", "wait_until"]
