"""What a build may reach, and who may build and use a template."""

import json

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template


def scoped(server, folder, **policy):
    (path := folder / "policy.json").write_text(json.dumps(policy))
    return server.sdk | {"api_key": server.cli("keys", "create", "--policy", path).stdout.strip()}


def test_a_step_has_its_keys_egress(online, tmp_path):
    template = Template().from_base_image().run_cmd("curl -sS https://web.test > page")
    Template.build(template, "fetched", **online.sdk)
    sandbox = Sandbox.create("fetched", **online.sdk)
    assert sandbox.files.read("page").startswith("web.test at")
    sandbox.kill()
    with pytest.raises(BuildException, match="Could not resolve host"):
        Template.build(template, "offline", **scoped(online, tmp_path, max_fork=1))


def test_other_teams_and_narrow_keys_are_kept_out(build, server, tmp_path):
    template = Template().from_base_image()
    info = build(template)
    server.cli("teams", "create", "template-strangers")
    key = server.cli("keys", "create", "--team", "template-strangers").stdout.strip()
    for reference in build.name, f"default/{build.name}", info.template_id:
        assert not Template.delete(reference, api_key=key)
        with pytest.raises(SandboxException, match="404"):
            Sandbox.create(reference, api_key=key)
        with pytest.raises(BuildException, match="was not found"):
            Template.build(Template().from_template(reference), "theirs", api_key=key)

    no_delete = scoped(server, tmp_path, operations=["read", "create", "exec", "snapshot"])
    with pytest.raises(BuildException, match="not permitted to delete"):
        Template.build(template, build.name, **no_delete)
    base_only = scoped(server, tmp_path, allow_profiles=["base"])
    with pytest.raises(SandboxException, match="not one of this key's"):
        Sandbox.create(build.name, **base_only)
