"""Serves wheels and Debian packages that it makes. A download stops halfway until `go` exists."""

import base64
import hashlib
import http.server
import os
import random
import subprocess
import time
import zipfile
from pathlib import Path

COUNT = 4
# Each package's own script stops too, so that dpkg is caught holding its locks.
POSTINST = "#!/bin/sh\ntouch /tmp/configuring; until [ -e /tmp/configure ]; do sleep 0.02; done\n"


def payload(number):
    return random.Random(number).randbytes(300_000)


def make_wheel(number):
    info = f"part{number}-1.dist-info"
    files = {
        f"part{number}.py": f"DATA = {base64.b64encode(payload(number))!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: part{number}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(f"part{number}-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


def make_deb(number):
    name = f"part{number}"
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
    os.makedirs(f"{name}/DEBIAN")
    os.makedirs(f"{name}/opt")
    Path(name, "opt", name).write_bytes(payload(number))
    Path(name, "DEBIAN/control").write_text(control)
    Path(name, "DEBIAN/postinst").write_text(POSTINST)
    Path(name, "DEBIAN/postinst").chmod(0o755)
    subprocess.run(["dpkg-deb", "-Znone", "-b", name], check=True, capture_output=True)
    data = Path(f"{name}.deb").read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    return f"{control}Filename: ./{name}.deb\nSize: {len(data)}\nSHA256: {digest}\n\n"


class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        target.write(source.read(100_000))
        if "part2" in self.path:
            Path("/tmp/downloading").touch()
            while not os.path.exists("/tmp/download"):
                time.sleep(0.02)
        target.write(source.read())


os.mkdir("mirror")
os.chdir("mirror")
for number in range(COUNT):
    make_wheel(number)
Path("Packages").write_text("".join(map(make_deb, range(COUNT))))
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
Path("ready").touch()
server.serve_forever()
