"""E2B's own `Template`, against real builds."""

import os

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, TemplateException, wait_for_url

from tests.harness import wait_until
from tests.images.support import file, tar


def output(sandbox, command):
    return sandbox.commands.run(command).stdout.strip()


def test_every_kind_of_step_and_a_warm_server(build, tmp_path):
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/deep/index.html").write_text("hello")
    (tmp_path / "site/link").symlink_to("/etc/passwd")
    os.link(tmp_path / "site/deep/index.html", tmp_path / "site/twin")
    (tmp_path / "a b.txt").write_text("a")
    (tmp_path / "c.txt").write_text("c")
    info = build(
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("c.txt", "renamed", mode=0o600)
        .copy("*.txt", "/opt/texts", user="root")
        .set_envs({"APP": "/srv/app", "PATH": "/opt/bin:$PATH", "TEXT": "$(id) `id` '\""})
        .set_user("builder")
        .set_workdir("$APP")
        .copy("site", ".")
        .run_cmd("echo $APP $(whoami) > note; echo printed")
        .set_start_cmd(
            "echo $$ > pid; exec python3 -m http.server 8000", wait_for_url("localhost:8000")
        ),
        memory_mb=512,
    )
    assert "printed" in build.log
    sandbox = Sandbox.create(build.name, envs={"APP": "mine"})
    details = sandbox.get_info()
    assert (details.template_id, details.memory_mb) == (info.template_id, 512)
    assert output(sandbox, "kill -0 $(cat pid) && curl -s localhost:8000/deep/") == "hello"
    assert output(sandbox, 'echo $APP "$TEXT" ${PATH//*opt*/ok}') == "mine $(id) `id` '\" ok"
    assert output(sandbox, "cat note; stat -c '%U %h' twin; readlink link").splitlines() == [
        "/srv/app builder",
        "builder 2",
        "/etc/passwd",
    ]
    listing = output(sandbox, "stat -c '%n %U %a' /home/user/renamed /opt/texts/*")
    assert listing.splitlines() == [
        "/home/user/renamed user 600",
        "/opt/texts/a b.txt root 644",
        "/opt/texts/c.txt root 644",
    ]
    (copy,) = sandbox.fork()
    for descendant in copy, Sandbox.create(sandbox.create_snapshot().snapshot_id):
        assert output(descendant, "whoami; pwd") == "builder\n/srv/app"


def test_a_rebuild_redoes_only_what_changed(build, tmp_path):
    def stamps(**options):
        template = Template(file_context_path=tmp_path).from_template("base")
        template.run_cmd("date +%N > one").copy("data", "data").run_cmd("date +%N > two")
        build(template, **options)
        return output(Sandbox.create(build.name), "cat one data two").split()

    (tmp_path / "data").write_text("old\n")
    first = stamps()
    assert (stamps(), build.cached) == (first, [1, 2, 3])
    (tmp_path / "data").write_text("new\n")
    changed = stamps()
    assert (changed[:2], build.cached) == ([first[0], "new"], [1])
    assert changed[2] != first[2]
    forced = stamps(skip_cache=True)
    assert forced[0] != first[0]
    assert stamps() == forced


def test_a_failed_build_says_why_and_leaves_the_last_good_one(build):
    def start():
        return Template().from_template("base").run_cmd("echo good > state")

    build(start())
    with pytest.raises(BuildException, match=r"exit status 3:\nthe cause"):
        build(start().run_cmd("echo bad > state; echo the cause >&2; exit 3"))
    with pytest.raises(BuildException, match=r"start command failed with exit status 4:\nno port"):
        build(start().set_start_cmd("echo no port; exit 4", "false"))
    with pytest.raises(BuildException, match="'nowhere' was not found"):
        build(Template().from_template("nowhere"))
    assert output(Sandbox.create(build.name), "cat state") == "good"
    statuses = [each.status.value for each in Template.list_builds(build.name).next_items()]
    assert statuses == ["error", "error", "error", "ready"]


def test_a_dockerfile_and_a_template_built_on_it(build, tmp_path):
    (tmp_path / "app.sh").write_text("echo from $WHERE")
    tmp_path.chmod(0o700)
    dockerfile = """\ufeff# syntax=docker/dockerfile:1
        ARG BASE=e2bdev/base
        FROM ${BASE}:latest AS only
        ARG OWNER=1234 FILE=docker.txt
        env WHERE ${FILE%.*}

        WORKDIR /app
        COPY --chown=$OWNER:${OWNER} app.sh bin/.
        COPY . /whole
        RUN sh bin/app.sh > out && \\
            # A comment
            test "$(stat -c %u:%g bin/app.sh)" = 1234:1234
    """
    (tmp_path / "Dockerfile").write_text(dockerfile, newline="\r\n")
    build(Template(file_context_path=tmp_path).from_dockerfile(str(tmp_path / "Dockerfile")), "v1")
    build(Template().from_template(f"{build.name}:v1").run_cmd("cat out - > ~/more <<< $WHERE"))
    sandbox = Sandbox.create(build.name)
    assert output(sandbox, "whoami; cat ~/more") == "user\nfrom docker\ndocker"
    assert output(sandbox, "ls /whole") == "Dockerfile\napp.sh"


def test_tags_listing_and_deleting(build):
    name = build.name
    assert not Template.exists(name)
    one = build(Template().from_template("base").set_envs({"V": "1"}), "v1", tags=["Stable"])
    assert one.tags == ["v1", "stable"]
    with pytest.raises(SandboxException, match="no finished build tagged 'default'"):
        Sandbox.create(name)
    two = build(Template().from_template("base").set_envs({"V": "2"}))
    assert Template.assign_tags(name, "stable").build_id == two.build_id
    for reference, version in (f"{name}:v1", "1"), (f"{name}:stable", "2"), (two.template_id, "2"):
        sandbox = Sandbox.create(reference)
        assert output(sandbox, "echo $V") == version
    Template.remove_tags(name, "v1")
    assert {tag.tag for tag in Template.get_tags(name)} == {"stable", "default"}
    with pytest.raises(TemplateException, match="cannot be removed"):
        Template.remove_tags(name, "default")
    with pytest.raises(SandboxException, match="already names a template"):
        sandbox.create_snapshot(name=name)
    assert Template.exists(name)
    assert Template.get_info(name).build_count == 2
    assert two.template_id in [each.template_id for each in Template.list().next_items()]
    assert Template.delete(name)
    assert not Template.exists(name)
    assert output(sandbox, "echo $V") == "2"


def test_deleting_a_template_stops_its_build(build, server):
    slow = Template().from_template("base").run_cmd("echo began; sleep 600")
    info = Template.build_in_background(slow, build.name)
    wait_until(lambda: "began" in Template.get_build_status(info).logs, "the step's output")
    assert Template.delete(build.name)
    assert 'keiki_sandboxes{state="starting"} 0.0' in server.crucible.get("/metrics").text


def test_bad_requests_name_their_cause(build, server):
    api = server.api
    for name in "base", "a b", "other/name", "":
        assert api.post("/v3/templates", json={"name": name}).status_code == 400
    ids = api.post("/v3/templates", json={"name": build.name}).json()
    path = f"/templates/{ids['templateID']}/builds/{ids['buildID']}"
    for step, cause in [
        ({"type": "EXPOSE", "args": ["80"]}, "Step 1: 'EXPOSE'"),
        ({"type": "ENV", "args": ["A"]}, "in pairs"),
        ({"type": "COPY", "args": ["a", "b"], "filesHash": "../x"}, "hash of files"),
        ({"type": "COPY", "args": ["a", "b", "", "rwx"], "filesHash": "x"}, "octal"),
    ]:
        reply = api.post(f"/v2{path}", json={"fromTemplate": "base", "steps": [step]})
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text

    url = api.get(f"/templates/{ids['templateID']}/files/cut").json()["url"]
    archive = tar(file("a", b"x" * 9999))
    assert httpx.put(url.replace(".cut.", ".other."), content=archive).status_code == 401
    assert httpx.put(url, content=archive[:2000]).status_code == 200
    step = {"type": "COPY", "args": ["a", "b"], "filesHash": "cut"}
    assert api.post(f"/v2{path}", json={"fromTemplate": "base", "steps": [step]}).is_success
    reason = wait_until(lambda: api.get(f"{path}/status").json().get("reason"), "the failure")
    assert (reason["step"], "not a whole tar" in reason["message"]) == ("1", True)


def test_templates_and_their_cache_survive_a_restart(start_server):
    server = start_server()
    template = Template().from_template("base").run_cmd("date +%N > stamp")
    Template.build(template, "kept", **server.sdk)
    stamp = output(Sandbox.create("kept", **server.sdk), "cat stamp")
    slow = Template().from_template("base").run_cmd("echo began; sleep 600")
    cut = Template.build_in_background(slow, "kept", **server.sdk)
    wait_until(lambda: "began" in Template.get_build_status(cut, **server.sdk).logs, "output")
    server.restart()
    status = Template.get_build_status(cut, **server.sdk)
    assert ("began" in status.logs, "server stopped" in status.reason.message) == (True, True)
    assert output(Sandbox.create("kept", **server.sdk), "cat stamp") == stamp
    Template.build(template, "twin", **server.sdk)
    assert output(Sandbox.create("twin", **server.sdk), "cat stamp") == stamp
    for name in "kept", "twin":
        assert Template.delete(name, **server.sdk)
    Template.build(template, "fresh", **server.sdk)
    assert output(Sandbox.create("fresh", **server.sdk), "cat stamp") != stamp
