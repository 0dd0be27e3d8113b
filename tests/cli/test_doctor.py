import subprocess

import pytest

from keiki.cli import host_checks
from keiki.errors import HostError
from tests.harness import keiki
from tests.harness.server import KEIKI


def test_this_host_passes_and_shares_memory():
    lines = keiki("doctor").stdout.splitlines()
    assert all(line.startswith("ok") for line in lines)
    assert "Fork: 3 copies" in lines[-1]


def test_every_failure_comes_with_its_fix():
    hobbled = ["setpriv", "--bounding-set=-sys_admin", "prlimit", "--nofile=1024:1024"]
    done = subprocess.run([*hobbled, *KEIKI, "doctor"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "FAIL  Privileges: Root lacks CAP_SYS_ADMIN" in done.stdout
    assert "FAIL  Limits: At most 1024 files" in done.stdout
    assert done.stdout.count("FAIL") == done.stdout.count("Fix:")


def test_a_low_sysctl_gets_the_command_that_raises_it(tmp_path):
    (tmp_path / "fs/inotify").mkdir(parents=True)
    (tmp_path / "fs/inotify/max_user_instances").write_text("8\n")
    with pytest.raises(HostError, match="max_user_instances is 8") as raised:
        host_checks.limits(tmp_path)
    assert raised.value.hint == "sysctl -w fs.inotify.max_user_instances=8192"


def test_setup_builds_nothing_the_second_time(images):
    done = keiki("setup")
    assert str(images.base_root) in done.stdout
    assert "base:" not in done.stderr
