"""Sandboxes and templates from OCI images, through both dialects."""

import socket
import subprocess
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from e2b import BuildException, Sandbox, Template

from tests.harness import wait_until
from tests.images.support import LOGIN, busybox, docker_save, file, link, running_registry, tar

AUTH = {"username": LOGIN[0], "secret": LOGIN[1]}
HELLO = '#include <stdio.h>\nint main(void) { puts("hello"); }'


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def puller(start_session_server):
    server = start_session_server("--allow-private", "127.0.0.1")
    yield server
    assert server.stop() == 0


def imported(crucible, archive, tag):
    reply = crucible.post("/images/import", params={"tag": tag}, content=archive)
    assert reply.status_code == 201, reply.text
    return reply.json()


def service_output(crucible, sandbox):
    def read():
        records = crucible.get(f"/sandboxes/{sandbox['id']}/logs?source=service").json()["records"]
        return "".join(record["text"] for record in records if record["stream"] == "stdout")

    return wait_until(read, "the service's output")


def test_an_image_runs_its_command_and_forks(crucible):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = f"echo $A $B $PWD $(id -u) | tee index.html; exec httpd -f -p {port}"
    archive = docker_save(
        busybox(),
        Entrypoint=["sh", "-c"],
        Cmd=[script],
        Env=["A=image", "B=image"],
        User="65534",
        WorkingDir="/tmp",
        ExposedPorts={f"{port}/tcp": {}},
    )
    image = imported(crucible, archive, "web:1")
    assert (image["cmd"], image["exposed_ports"]) == ([script], [f"{port}/tcp"])
    sandbox = crucible.create(image={"oci": "web:1"}, env={"B": "mine"}, publish_all=True)
    assert service_output(crucible, sandbox) == "image mine /tmp 65534\n"

    def fetch():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/").text
        except httpx.TransportError:
            return None

    assert wait_until(fetch, "the image's server") == "image mine /tmp 65534\n"
    for reference in "web:1", "docker.io%2Flibrary%2Fweb:1", image["digest"], image["digest"][7:19]:
        assert crucible.get(f"/images/{reference}").json() == image
    assert image in crucible.get("/images").json()["images"]
    assert crucible.delete("/images/web:1").status_code == 204
    reply = crucible.post("/sandboxes", json={"image": {"oci": "web:1"}, "pull": "never"})
    assert reply.status_code == 404

    (copy,) = crucible.fork(crucible.snapshot(sandbox["id"])["id"])
    page = crucible.exec(copy["id"], "wget", "-qO-", f"http://127.0.0.1:{port}/")
    assert page.stdout == b"image mine /tmp 65534\n"


@pytest.mark.parametrize("kind", ["distroless", "musl"])
def test_an_image_needs_no_shell_and_no_glibc(crucible, tmp_path, kind):
    if kind == "musl":
        loader = next(Path("/usr/lib").glob("ld-musl-*.so.1"))
        compiler, libraries = ["musl-gcc"], [file(f"lib/{loader.name}", loader.read_bytes())]
    else:
        compiler, libraries = ["gcc", "-static"], []
    argv = [*compiler, "-xc", "-", "-o", tmp_path / "hello"]
    subprocess.run(argv, input=HELLO, text=True, check=True)
    layer = tar(file("hello", (tmp_path / "hello").read_bytes()), *libraries)
    imported(crucible, docker_save(layer, Entrypoint=["/hello"]), kind)
    sandbox = crucible.create(image={"oci": kind})
    assert service_output(crucible, sandbox) == "hello\n"
    (copy,) = crucible.fork(crucible.snapshot(sandbox["id"])["id"])
    assert crucible.exec(copy["id"], "/hello").stdout == b"hello\n"

    (tmp_path / "note").write_text("copied")
    Template.build(
        Template(file_context_path=tmp_path).from_image(kind).copy("note", "."),
        kind,
        skip_cache=True,
    )
    assert Sandbox.create(kind).files.read("note") == "copied"
    assert Template.delete(kind)


def test_an_images_links_lead_nowhere_on_the_host(crucible, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    links = [link(name, outside) for name in ("etc", "run", "dev", "proc", ".keiki")]
    layer = tar(file("busybox", Path("/bin/busybox").read_bytes()), *links)
    imported(crucible, docker_save(layer), "links")
    sandbox = crucible.create(image={"oci": "links"})
    assert crucible.exec(sandbox["id"], "/busybox", "echo", "up").stdout == b"up\n"
    assert not list(outside.iterdir())


def test_loopback_is_closed_by_default(crucible, registry):
    name = registry.push("closed", docker_save(tar(file("a", ""))))
    reply = crucible.post("/images", json={"ref": name, "registry_auth": AUTH})
    assert (reply.status_code, "allow-private" in reply.text) == (502, True), reply.text


def test_pull_policies_and_credentials(puller, registry):
    crucible = puller.crucible

    def version(**options):
        sandbox = crucible.create(image={"oci": name}, registry_auth=AUTH, **options)
        return crucible.exec(sandbox["id"], "cat", "/version").stdout

    name = registry.push("moving", docker_save(busybox(), tar(file("version", "1"))))
    reply = crucible.post("/images", json={"ref": name})
    assert (reply.status_code, "unauthorized" in reply.text) == (502, True), reply.text
    assert version() == b"1"
    registry.push("moving", docker_save(busybox(), tar(file("version", "2"))))
    assert (version(), version(pull="always"), version(pull="never")) == (b"1", b"2", b"2")
    assert len(crucible.get("/images").json()["images"]) == 1
    assert LOGIN[1] not in puller.log

    puller.cli("teams", "create", "others")
    key = puller.cli("keys", "create", "--team", "others").stdout.split()[0]
    headers = {"Authorization": f"Bearer {key}"}
    reply = crucible.post("/sandboxes", json={"image": {"oci": name}}, headers=headers)
    assert (reply.status_code, "unauthorized" in reply.text) == (502, True), reply.text


def test_a_template_from_a_private_image(puller, registry):
    apk = tar(file("bin/apk", '#!/bin/sh\necho "$@" > /asked'))
    name = registry.push("private", docker_save(busybox(), apk, Env=["PATH=/opt/bin:/bin"]))
    with pytest.raises(BuildException, match="unauthorized"):
        Template.build(Template().from_image(name), "private", **puller.sdk)
    template = Template().from_image(name, *LOGIN).run_cmd("echo $(whoami) $PATH > built")
    Template.build(template, "private", **puller.sdk)
    sandbox = Sandbox.create("private", **puller.sdk)
    assert sandbox.commands.run("cat ~/built").stdout == "user /opt/bin:/bin\n"
    assert sandbox.files.read("/asked").startswith("add --no-cache bash sudo git curl")

    assert puller.crucible.get(f"/images/{quote(name, safe='')}").status_code == 200
    assert Template.delete("private", **puller.sdk)
    assert puller.crucible.get(f"/images/{quote(name, safe='')}").status_code == 404
    assert sandbox.commands.run("cat ~/built").stdout.startswith("user")


def test_tools_that_failed_to_install_are_tried_again(build, crucible):
    apk = tar(file("bin/apk", "#!/bin/sh\necho no mirror; exit 1"))
    imported(crucible, docker_save(busybox(), apk), "offline")
    for cached in [], [1]:
        build(Template().from_image("offline").run_cmd("true"))
        assert ("no mirror" in build.log, build.cached) == (True, cached)
        assert any("apk could not install bash" in line for line in build.log)


@pytest.mark.heavy
def test_a_debian_image(server, images, tmp_path):
    leave_out = [
        f"--exclude=./{path}"
        for path in (
            "home/user",
            "etc/sudoers.d/user",
            "usr/lib/gcc",
            "usr/share/nodejs",
            "usr/include",
        )
    ]
    layer = subprocess.check_output(["tar", "-c", *leave_out, "-C", images.base_root, "."])
    accounts = [
        file(
            f"etc/{name}",
            "".join(
                line
                for line in (images.base_root / "etc" / name).read_text().splitlines(True)
                if not line.startswith("user:")
            ),
            mode=0o644,
        )
        for name in ("passwd", "group", "shadow")
    ]
    stock = (images.base_root / "usr/share/base-files/profile").read_text()
    profile = file("etc/profile", stock, mode=0o644)
    archive = docker_save(layer, tar(*accounts, profile), Env=["PATH=/opt/bin:/usr/bin"])
    imported(server.crucible, archive, "debian-like")
    Template.build(Template().from_image("debian-like").run_cmd("sudo whoami > who"), "debian-like")
    done = Sandbox.create("debian-like").commands.run("whoami; cat who; echo $PATH")
    assert done.stdout == "user\nroot\n/home/user/.local/bin:/opt/bin:/usr/bin\n"
