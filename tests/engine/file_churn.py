"""Does seeded random things to the folder that it is given, and describes what is in it.

The same lines on the same tree give the same tree, so a run on a plain folder is the model.
"""

import hashlib
import json
import mmap
import os
import random
import shutil
import stat
import sys
from contextlib import suppress

NAMES = ["a", "b", "c", "d", "e", "two words", "\N{SNOWMAN}"]
TIME = 1_500_000_000_123_456_789
held = []


def walk(folder="."):
    for name in sorted(os.listdir(folder)):
        status = os.lstat(path := f"{folder}/{name}")
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            yield from walk(path)


def change(draw):
    tree = list(walk())
    files = [path for path, status in tree if stat.S_ISREG(status.st_mode)]
    folders = [path for path, status in tree if stat.S_ISDIR(status.st_mode)]
    new = f"{draw.choice(['.', *folders])}/{draw.choice(NAMES)}"
    data = draw.randbytes(draw.choice([0, 7, 7, 5000, 70_000]))
    match draw.randrange(20):
        case 0 | 1 | 2:
            with open(new, "xb") as file:
                file.write(data)
        case 3 | 4:
            os.mkdir(new)
        case 5:
            with open(draw.choice(files), "r+b") as file:
                before = os.stat(file.name)
                file.write(draw.randbytes(min(before.st_size, 5)))
            os.utime(file.name, ns=(TIME, before.st_mtime_ns))  # same size, same time
        case 6:
            os.truncate(draw.choice(files), draw.choice([0, 3, 200_000]))
        case 7:
            os.unlink(draw.choice(tree)[0])
        case 8:
            shutil.rmtree(folder := draw.choice(folders[len(folders) // 2 :]))
            if draw.random() < 0.6:
                os.mkdir(folder)
        case 9:
            os.rename(draw.choice(tree)[0], new)
        case 10:
            os.rename(draw.choice(folders), new)
        case 11 | 12:
            os.link(draw.choice(files), new)
        case 13:
            os.symlink("../nowhere", new) if data else os.mkfifo(new)
        case 14:
            os.chown(path := draw.choice(files + folders), draw.randrange(3), draw.randrange(3))
            os.chmod(path, draw.choice([0o600, 0o755, 0o1777]))
        case 15:
            path = draw.choice(files + folders)
            os.setxattr(path, "user.mark", data[:7]) if data else os.removexattr(path, "user.mark")
        case 16:
            held.append(os.open(draw.choice(files), os.O_RDWR | os.O_APPEND))
        case 17:
            with open(f"mapped{draw.randrange(10**9)}", "x+b") as file:
                file.truncate(100)
                mappings.append(mmap.mmap(file.fileno(), 100))
            os.unlink(file.name) if data else None
        case 18:
            os.write(draw.choice(held), data)
            os.close(held.pop(0)) if len(held) > 3 else None
        case 19:
            mapping = draw.choice(mappings)
            if mapping.size():
                mapping[0] = draw.randrange(256)


def describe():
    first_names, described = {}, {}
    for path, status in walk():
        facts = described[path] = [oct(status.st_mode), status.st_uid, status.st_gid]
        if stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))
        elif not stat.S_ISFIFO(status.st_mode):
            facts += [os.getxattr(path, name).hex() for name in os.listxattr(path)]
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts += [hashlib.md5(file.read()).hexdigest(), status.st_nlink]
            facts.append(first_names.setdefault(status.st_ino, path))
    for number, fd in enumerate(held):
        described[f"held {number}"] = hashlib.md5(os.pread(fd, 1 << 24, 0)).hexdigest()
    return described


mappings = []
os.chdir(sys.argv[1])
os.umask(0o022)
for line in sys.stdin:
    answer = None
    match line.split():
        case ["change", seed, count]:
            draw = random.Random(seed)
            for _ in range(int(count)):
                with suppress(OSError, IndexError):
                    change(draw)
        case ["close"]:
            held.clear(), mappings.clear()
        case ["describe"]:
            answer = describe()
        case ["times", which]:
            answer = {p: s.st_mtime_ns for p, s in walk() if which == "all" or not os.path.isdir(p)}
    print(json.dumps(answer), flush=True)
