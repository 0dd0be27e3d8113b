"""Trees that are large enough for several processes to copy."""

import os
import stat
import struct
import subprocess

import pytest

from keiki.engine.container import large_trees, upper_changes
from keiki.engine.container.file_tree import Entry

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 7, -1, 2, 7, 42, 4, 5, -1, 16, 7, -1, 32, 0, -1)
MODES = 0o644, 0o666, 0o4755, 0o2711, 0


@pytest.fixture
def folders(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    target.mkdir()
    for n in range(3 * large_trees.ENTRIES_PER_HELPER):
        (file := source / f"{n % 3}/{n % 60}/{n}").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(n) * (n % 50))
        os.chown(file, n % 2, n % 7)
        file.chmod(MODES[n % 11 % len(MODES)])
    yield source, target
    subprocess.run(["rm", "-rf", source, target], check=True)


def describe(top):
    described, first_names, waiting = {}, {}, [top]
    while waiting:
        status = (path := waiting.pop()).lstat()
        name = path.relative_to(top)
        facts = described[name] = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
        if stat.S_ISLNK(status.st_mode):
            facts.append(path.readlink())
            continue
        facts.append({key: os.getxattr(path, key) for key in os.listxattr(path)})
        if path.is_dir():
            waiting += sorted(path.iterdir())
        elif path.is_file():
            facts += path.read_bytes(), first_names.setdefault(status.st_ino, name)
    return described


def test_a_large_tree_is_copied_exactly(folders):
    source, target = folders
    os.link(source / "0/0/0", source / "1/1/linked")
    (source / "2/2" / os.fsdecode(b"\xff\n")).symlink_to("../../0")
    os.mkfifo(source / "2/5/fifo")
    os.setxattr(source / "2/8/8", "user.mark", b"\0kept")
    deep = source / "2"
    for _ in range(upper_changes.MAX_NESTING - 1):
        (deep := deep / "d").mkdir()
    for folder in source, source / "2", source / "2/11":  # Nothing in them may inherit these.
        os.setxattr(folder, "system.posix_acl_default", ACL)
        os.chown(folder, 5, 6)
        folder.chmod(0o2750)
    large_trees.copy(source, target, upper_changes.scan(source).root)
    assert describe(target) == describe(source)


def test_whiteouts_and_marks_reach_the_helpers(folders):
    source, target = folders
    scan = upper_changes.scan(source)
    scan.find("1/4").children["gone"] = Entry(None)
    scan.find("1/7").marks = {upper_changes.OPAQUE: b"y"}
    large_trees.copy(source, target, scan.root)
    assert (target / "1/4/gone").is_char_device()
    assert os.getxattr(target / "1/7", upper_changes.OPAQUE) == b"y"


def test_a_helpers_failure_is_raised(folders):
    source, target = folders
    root = upper_changes.scan(source).root
    (source / "1/4/4").unlink()
    with pytest.raises(FileNotFoundError):
        large_trees.copy(source, target, root)
