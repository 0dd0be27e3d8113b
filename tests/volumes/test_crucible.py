from e2b import Sandbox

from tests.e2b.support import forks_of, output, refusal


def with_volume(crucible, name):
    return crucible.create(volumes=[{"name": name, "path": "/data"}])["id"]


def shell(crucible, sandbox_id, script):
    return crucible.exec(sandbox_id, "sh", "-c", script).stdout.decode()


def code(reply):
    return reply.status_code, reply.json().get("code")


def test_the_first_mount_creates_a_volume_that_has_one_holder(server, crucible, name):
    holder = with_volume(crucible, name)
    shell(crucible, holder, "echo kept > /data/file")
    shown = crucible.get(f"/volumes/{name}").json()
    assert (shown["size_bytes"], shown["attached_to"]) == (2 << 30, holder)
    assert shown in crucible.get("/volumes").json()["volumes"]

    mounts = [{"name": name, "path": "/data"}]
    assert code(crucible.post("/sandboxes", json={"volumes": mounts})) == (409, "in_use")
    refusal(server.api.post("/sandboxes", json={"templateID": "base", "volumeMounts": mounts}), 409)
    assert code(crucible.delete(f"/volumes/{name}")) == (409, "in_use")
    assert code(crucible.post("/volumes", json={"name": name})) == (409, "name_taken")

    crucible.delete(f"/sandboxes/{holder}")
    holder = with_volume(crucible, name)
    assert shell(crucible, holder, "cat /data/file") == "kept\n"
    crucible.delete(f"/sandboxes/{holder}")
    assert crucible.delete(f"/volumes/{name}").status_code == 204
    assert code(crucible.get(f"/volumes/{name}")) == (404, "not_found")


def test_forks_get_no_volume_and_a_sleeper_keeps_it(crucible, name):
    holder = with_volume(crucible, name)
    shell(crucible, holder, "echo kept > /data/file")
    snapshot = crucible.snapshot(holder)["id"]
    assert shell(crucible, crucible.fork(snapshot)[0]["id"], "ls -A /data") == ""
    crucible.delete(f"/snapshots/{snapshot}")
    (copy,) = forks_of(Sandbox.connect(holder.removeprefix("sbx_")), 1)
    assert output(copy, "ls -A /data") == ""

    crucible.post(f"/sandboxes/{holder}/sleep").raise_for_status()
    assert code(crucible.delete(f"/volumes/{name}")) == (409, "in_use")
    crucible.post(f"/sandboxes/{holder}/wake").raise_for_status()
    assert shell(crucible, holder, "cat /data/file") == "kept\n"


def test_a_live_volume_is_cloned_and_a_detached_one_grows(crucible, name):
    assert crucible.post("/volumes", json={"name": name, "size_bytes": 16 << 20}).status_code == 201
    holder = with_volume(crucible, name)
    shell(crucible, holder, "echo before > /data/file")
    assert crucible.post(f"/volumes/{name}/clone", json={"to": f"{name}-2"}).status_code == 201
    shell(crucible, holder, "echo after > /data/file")

    bigger = {"size_bytes": 64 << 20}
    assert code(crucible.post(f"/volumes/{name}/grow", json=bigger)) == (409, "in_use")
    assert crucible.post(f"/volumes/{name}-2/grow", json=bigger).json()["size_bytes"] == 64 << 20
    assert crucible.post(f"/volumes/{name}-2/grow", json=bigger).status_code == 400
    script = "head -c 40M /dev/zero > /data/big && cat /data/file"
    assert shell(crucible, with_volume(crucible, f"{name}-2"), script) == "before\n"
    assert shell(crucible, holder, script + "; cat /data/file") == "after\n"
