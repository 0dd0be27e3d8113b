import hashlib
import io
import random

import pytest
from e2b import Sandbox, Volume
from e2b.exceptions import NotFoundException, VolumeException

from keiki.core.access import Access
from tests.e2b.support import keyless, output, refusal
from tests.harness import wait_until
from tests.harness.callers import api_of, new_key


def bearing(server, token):
    return keyless(server, {"Authorization": f"Bearer {token}"})


def test_a_volume_is_made_found_and_destroyed(server, volume, name):
    assert Volume.connect(volume.volume_id).name == name
    assert name in [each.name for each in Volume.list()]
    assert name in refusal(server.api.post("/volumes", json={"name": name}), 409)
    assert "letters" in refusal(server.api.post("/volumes", json={"name": "../a"}), 400)
    assert Volume.destroy(volume.volume_id) is True
    assert Volume.destroy(volume.volume_id) is False
    assert not list(server.data_dir.glob(f"pool/volumes/{volume.volume_id}*"))


def test_files_and_folders(volume):
    data = random.Random(0).randbytes(3_000_000)
    made = volume.write_file("a b/é?/big", io.BytesIO(data), force=True, uid=7, gid=8, mode=0o640)
    assert (made.path, made.size, made.uid, made.gid, made.mode) == (
        "/a b/é?/big", len(data), 7, 8, 0o640,
    )  # fmt: skip
    assert b"".join(volume.read_file(made.path, format="stream")) == data
    volume.write_file("/empty", "")
    assert volume.read_file("/empty") == ""
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/empty", "more")
    volume.write_file("/empty", "more", force=True)
    assert volume.read_file("/empty") == "more"
    assert not volume.exists("/empty/beneath")

    assert volume.make_dir("/x/y", force=True, mode=0o700).mode == 0o700
    with pytest.raises(VolumeException, match="exists"):
        volume.make_dir("/x")
    changed = volume.update_metadata("/x", uid=0, mode=0o711)
    assert (changed.type.value, changed.uid, changed.gid, changed.mode) == (
        "directory",
        0,
        1000,
        0o711,
    )
    assert [each.name for each in volume.list("/")] == ["a b", "empty", "x"]
    assert [each.path for each in volume.list("/a b", depth=2)] == ["/a b/é?", "/a b/é?/big"]

    volume.remove("/a b")
    assert not volume.exists("/a b")
    for call in volume.remove, volume.list, volume.read_file, volume.update_metadata:
        with pytest.raises(NotFoundException):
            call("/a b")
    with pytest.raises(NotFoundException):
        volume.write_file("/a b/c", "")
    for call in volume.remove, volume.read_file:
        with pytest.raises(VolumeException, match="400"):
            call("/")


def test_what_a_guest_plants_leads_nowhere(volume, mounted, tmp_path):
    (outside := tmp_path / "file").write_text("the host's")
    before = outside.stat()
    mounted.commands.run(
        f"cd /data; echo mine > own; ln -s {outside} link; ln -s {tmp_path} folder;"
        f"ln -s ../../../../../../../..{outside} climb; ln -s ../../own up; ln -s loop loop;"
        f"mkfifo pipe; mkdir d; ln -s {tmp_path} d/inner; touch $'\\xff'"
    )
    for path in "/link", "/climb", "/folder/file", f"/../../../../../../..{outside}":
        with pytest.raises(NotFoundException):
            volume.read_file(path)
        with pytest.raises(NotFoundException):
            volume.update_metadata(path, mode=0o777)
    with pytest.raises(NotFoundException):
        volume.write_file("/folder/file", "changed", force=True)
    for path, cause in ("/pipe", "not a regular file"), ("/loop", "symbolic links"):
        with pytest.raises(VolumeException, match=cause):
            volume.read_file(path)
    assert volume.read_file("/up") == "mine\n"
    listed = {each.path: each for each in volume.list("/", depth=3)}
    assert (listed["/link"].type.value, listed["/link"].target) == ("symlink", str(outside))
    assert "/\ufffd" in listed and "/folder/file" not in listed

    for path in "/link", "/pipe":
        assert volume.write_file(path, "replaced", force=True).type.value == "file"
    volume.remove("/d")
    volume.remove("/folder")
    assert outside.stat() == before and outside.read_text() == "the host's"


def test_a_volume_holds_no_more_than_its_size(server, name):
    made = server.api.post("/volumes", json={"name": name, "sizeBytes": 16 << 20}).json()
    volume = Volume.connect(made["volumeID"])
    volume.write_file("/kept", "old")
    with pytest.raises(VolumeException, match=r"507.*full"):
        volume.write_file("/kept", bytes(17 << 20), force=True)
    assert volume.read_file("/kept") == "old"

    data = random.Random(0).randbytes(6 << 20)
    volume.write_file("/fits", data)
    sandbox = Sandbox.create(volume_mounts={"/data": name})
    assert output(sandbox, "sha256sum /data/fits").startswith(hashlib.sha256(data).hexdigest())
    assert "No space left" in output(sandbox, "head -c 17M /dev/zero 2>&1 > /data/more; true")


def test_an_upload_that_is_cut_short_leaves_nothing(server, volume):
    def body():
        yield bytes(2 << 20)
        wait_until(lambda: volume.exists("/begun"))
        raise InterruptedError

    with bearing(server, volume.token) as client, pytest.raises(InterruptedError):
        query = {"path": "/begun/file", "force": True}
        client.put(f"/volumecontent/{volume.volume_id}/file", params=query, content=body())
    assert volume.list("/begun") == []


def test_a_token_opens_one_volume_as_far_as_its_key_may(server, volume, name):
    def status(token, method="GET", what="path"):
        with bearing(server, token) as client:
            path = f"/volumecontent/{volume.volume_id}/{what}"
            return client.request(method, path, params={"path": "/"}).status_code

    assert status(volume.token) == 200
    assert status(Volume.create(f"{name}-2").token) == status(server.key) == 401
    with api_of(server, new_key(server, own_team=True)) as stranger:
        refusal(stranger.get(f"/volumes/{volume.volume_id}"), 404)
        body = {"templateID": "base", "volumeMounts": [{"name": name, "path": "/data"}]}
        assert "not found" in refusal(stranger.post("/sandboxes", json=body), 400)

    token = Volume.connect(volume.volume_id, api_key=new_key(server, operations=["read"])).token
    assert [status(token), status(token, "PUT", "file"), status(token, "DELETE")] == [200, 403, 403]
    with Access.open(server.data_dir) as access:
        access.revoke_key(token.partition(".")[0])
    assert status(token) == 401
