"""`make` writes a tar of 5,000 files of every kind. `list FOLDER` describes what came of it."""

import hashlib
import io
import os
import random
import stat
import sys
import tarfile


def make():
    draw = random.Random(0)
    with tarfile.open("tree.tar", "w") as tar:
        for number in range(5000):
            entry, data = tarfile.TarInfo(f"tree/{number // 50}/{number}"), b""
            entry.mtime, entry.uid = 1_500_000_000 + number, draw.choice([0, 1000])
            entry.mode = draw.choice([0o644, 0o755, 0o444, 0o4755])
            if number % 10 == 8:
                entry.type, entry.linkname = tarfile.SYMTYPE, str(number - 1)
            elif number % 10 == 9:
                entry.type, entry.linkname = tarfile.LNKTYPE, f"tree/0/{draw.randrange(8)}"
            else:
                data = draw.randbytes(draw.randrange(200))
                entry.size, entry.pax_headers = len(data), {"SCHILY.xattr.user.n": str(number)}
            tar.addfile(entry, io.BytesIO(data))


def describe(top):
    first_names = {}
    for path in sorted(f"{at}/{name}" for at, _, names in os.walk(top) for name in names):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            content = [os.readlink(path)]
        else:
            with open(path, "rb") as file:
                content = [hashlib.md5(file.read()).hexdigest(), os.getxattr(path, "user.n")]
        facts = status.st_mode, status.st_uid, status.st_nlink, status.st_mtime_ns
        print(path, *facts, *content, first_names.setdefault(status.st_ino, path))


make() if sys.argv[1] == "make" else describe(sys.argv[2])
