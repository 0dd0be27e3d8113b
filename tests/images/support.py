"""Images that the tests build, and Debian's docker-registry on loopback to hold them."""

import hashlib
import io
import json
import platform
import socket
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

from tests.harness import wait_until

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
LOGIN = ("reader", "pass:word")
HTPASSWD = "reader:$2b$04$Zc2XdKhNtELTSdP.PUZZKOEgT7AMz01uJgBMEldmSDiBg8tm0UIKe\n"


def entry(name, kind=tarfile.REGTYPE, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(data), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def folder(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def file(name, data, **fields):
    return entry(name, data=data if isinstance(data, bytes) else data.encode(), **fields)


def link(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=str(target))


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def busybox():
    """A layer with a shell and tools, but no bash, no C library and no account but root."""
    names = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return tar(
        *map(folder, ("bin", "etc", "root")),
        folder("tmp", mode=0o1777),
        file("bin/busybox", Path("/bin/busybox").read_bytes()),
        *(link(f"bin/{name}", "busybox") for name in names if name != "busybox"),
        file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\n", mode=0o644),
        file("etc/group", "root:x:0:\n", mode=0o644),
    )


def docker_save(*layers, architecture=ARCHITECTURE, **config):
    document = {
        "os": "linux",
        "architecture": architecture,
        "config": config,
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers],
        },
    }
    names = [f"{number}.tar" for number in range(len(layers))]
    return tar(
        file("manifest.json", json.dumps([{"Config": "config.json", "Layers": names}])),
        file("config.json", json.dumps(document)),
        *map(file, names, layers),
    )


def skopeo_copy(archive, target, scratch, *options):
    (source := scratch / "source.tar").write_bytes(archive)
    argv = ["skopeo", "--insecure-policy", "copy", "-q", *options, f"docker-archive:{source}"]
    subprocess.run([*argv, target], check=True)


class Registry:
    def __init__(self, scratch, port):
        self.scratch, self.port = scratch, port

    def push(self, name, archive, *options):
        """Returns the image's full name."""
        reference = f"127.0.0.1:{self.port}/{name}"
        options = ("--dest-tls-verify=false", f"--dest-creds={':'.join(LOGIN)}", *options)
        skopeo_copy(archive, f"docker://{reference}", self.scratch, *options)
        return reference


@contextmanager
def running_registry(scratch, **tls):
    """It asks for LOGIN."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (scratch / "htpasswd").write_text(HTPASSWD)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(scratch / "blobs")}},
        "http": {"addr": f"127.0.0.1:{port}", "tls": tls},
        "auth": {"htpasswd": {"realm": "tests", "path": str(scratch / "htpasswd")}},
    }
    (scratch / "config.yml").write_text(json.dumps(settings))
    argv = ["setpriv", "--pdeathsig=KILL", "docker-registry", "serve", scratch / "config.yml"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(listens, "the registry to start")
            yield Registry(scratch, port)
        finally:
            process.kill()
