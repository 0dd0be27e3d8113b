"""Pulling, importing and unpacking, with no sandbox."""

import asyncio
import gzip
import os
import socket
import subprocess
import tarfile

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from keiki.errors import CapacityError, ForbiddenError, InvalidError
from keiki.images.oci import Credentials, ImageError, Reference, tools, workspace
from tests.images.support import (
    LOGIN,
    docker_save,
    entry,
    file,
    folder,
    link,
    running_registry,
    skopeo_copy,
    tar,
)

SIMPLE = docker_save(tar(file("hello", "hi")))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


class Dialer:
    """Reaches one port on loopback, and refuses all else."""

    def __init__(self, port):
        self.port, self.refused = port, []

    async def __call__(self, host, port):
        if (host, port) != ("127.0.0.1", self.port):
            self.refused.append((host, port))
            raise ForbiddenError(f"{host} is closed")
        return socket.create_connection((host, port))


async def load(space, archive):
    space.archive.write_bytes(archive)
    await space.load()
    return await space.unpack()


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
async def test_pull_applies_layers_in_order(registry, tmp_path, compression):
    archive = docker_save(
        tar(
            folder("a"), file("a/old", compression), file("gone", ""), folder("b"), file("b/x", "")
        ),
        tar(
            file(".wh.gone", ""),
            file("b/.wh..wh..opq", ""),
            file("b/own", "mine", uid=1234, gid=99, mode=0o4750),
            entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
        ),
        Env=["A=b=c"],
        Cmd=["run"],
        StopSignal="SIGRTMIN+3",
        ExposedPorts={"80": {}, "53/udp": {}},
    )
    options = ("--format=oci", f"--dest-compress-format={compression}")
    reference = Reference.parse(registry.push(f"layers:{compression}", archive, *options))
    dial = Dialer(registry.port)
    async with workspace(tmp_path) as space:
        digest = await space.resolve(reference, Credentials(*LOGIN), dial)
        await space.download(reference, digest, dial)
        tree = await space.unpack()
        found = {str(path.relative_to(tree.root)) for path in tree.root.rglob("*")}
        assert found == {"a", "a/old", "b", "b/own"}
        status = (tree.root / "b/own").stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 99, 0o4750)
        assert (tree.entries, tree.content_bytes) == (4, 8)
        assert (tree.config.env, tree.config.cmd) == ({"A": "b=c"}, ("run",))
        assert (tree.config.stop_signal, tree.config.ports) == (37, ((53, "udp"), (80, "tcp")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "login", "cause"),
    [
        ("private", None, "unauthorized"),
        ("private", Credentials("reader", "wrong"), "unauthorized"),
        ("absent", Credentials(*LOGIN), "manifest unknown"),
    ],
)
async def test_failed_pull_names_the_cause(registry, tmp_path, name, login, cause):
    reference = Reference.parse(registry.push("private", SIMPLE).replace("private", name))
    async with workspace(tmp_path) as space:
        with pytest.raises(ImageError, match=cause):
            await space.resolve(reference, login, Dialer(registry.port))


async def test_a_named_registry_needs_a_trusted_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:registry.test", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    with running_registry(tmp_path, certificate=str(certificate), key=str(key)) as registry:
        registry.push("secure", docker_save(tar(file("large", content := os.urandom(5 << 20)))))
        reference, login = Reference.parse("registry.test/secure"), Credentials(*LOGIN)

        async def dial(host, port):
            assert (host, port) == ("registry.test", 443)
            return socket.create_connection(("127.0.0.1", registry.port))

        async with workspace(tmp_path / "spaces") as space:
            with pytest.raises(ImageError, match="unknown authority"):
                await space.resolve(reference, login, dial)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            await space.download(reference, await space.resolve(reference, login, dial), dial)
            assert ((await space.unpack()).root / "large").read_bytes() == content


@pytest.mark.parametrize("via", ["registry", "redirect", "token"])
async def test_every_connection_asks_the_policy(tmp_path, via):
    async def answer(request):
        if via == "token":
            challenge = 'Bearer realm="http://closed.test:81/token"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        if request.path == "/v2/":
            return web.Response()
        raise web.HTTPTemporaryRedirect("http://closed.test:81/manifest")

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    dial = Dialer(port := runner.addresses[0][1])
    name = "closed.test:81/image" if via == "registry" else f"127.0.0.1:{port}/image"
    try:
        async with workspace(tmp_path) as space:
            with pytest.raises(ImageError, match=r"closed\.test is closed"):
                await space.resolve(Reference.parse(name), None, dial)
    finally:
        await runner.cleanup()
    assert set(dial.refused) == {("closed.test", 81)}


async def test_each_kind_of_archive_loads(tmp_path):
    skopeo_copy(SIMPLE, f"oci-archive:{tmp_path}/oci.tar", tmp_path)
    for archive in SIMPLE, gzip.compress(SIMPLE), (tmp_path / "oci.tar").read_bytes():
        async with workspace(tmp_path / "spaces") as space:
            assert ((await load(space, archive)).root / "hello").read_text() == "hi"


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (b"not a tar", "holds no single image"),
        (SIMPLE[:3000], "holds no single image"),
        (docker_save(tar(file("a", "")), architecture="s390x"), "is for linux/s390x"),
    ],
    ids=["text", "cut", "architecture"],
)
async def test_bad_archive_names_the_cause(tmp_path, archive, cause):
    async with workspace(tmp_path) as space:
        with pytest.raises(ImageError, match=cause):
            await load(space, archive)


async def test_archive_reaches_nothing_outside_its_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("the host's")
    climb = "../" * 20 + str(outside)
    for layer in (
        tar(file(f"{climb}/new", "x"), link("out", outside), file("out/kept", "x")),
        tar(link("out", climb), file("out/.wh.kept", "")),
        tar(entry("copy", tarfile.LNKTYPE, linkname=f"{climb}/kept")),
        tar(folder("dir", pax_headers={"SCHILY.xattr.trusted.overlay.redirect": "/"})),
    ):
        async with workspace(tmp_path / "spaces") as space:
            try:
                root = (await load(space, docker_save(layer))).root
            except ImageError:
                continue
            assert not (root / "copy").exists()
            assert not ((root / "dir").exists() and os.listxattr(root / "dir"))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "the host's"}


async def test_a_full_disk_stops_the_tool(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "RESERVE_BYTES", 1 << 60)

    async def never(host, port):
        await asyncio.Future()

    async with workspace(tmp_path) as space:
        with pytest.raises(CapacityError, match="GiB free"):
            await space.resolve(Reference.parse("slow.test/image"), None, never)


@pytest.mark.parametrize(
    ("text", "full"),
    [
        (" python ", "docker.io/library/python:latest"),
        ("index.docker.io/python:3.12", "docker.io/library/python:3.12"),
        ("oven/bun", "docker.io/oven/bun:latest"),
        ("Registry.Test:5000/a/b:V1", "registry.test:5000/a/b:V1"),
        (f"localhost/a:1@sha256:{'0' * 64}", f"localhost/a@sha256:{'0' * 64}"),
    ],
)
def test_names_are_read_as_docker_reads_them(text, full):
    assert str(Reference.parse(text)) == full


@pytest.mark.parametrize(
    "text", ["", "Python", "--help", "dir:/etc", "docker://a", "a.test:0/b", "a/../b", "a" * 600]
)
def test_other_names_are_refused(text):
    with pytest.raises(InvalidError, match="not an image's name"):
        Reference.parse(text)


@given(st.text("ab1.:/_-@ A", max_size=20))
def test_a_full_name_parses_to_itself(text):
    try:
        reference = Reference.parse(text)
    except InvalidError:
        return
    assert Reference.parse(str(reference)) == reference
