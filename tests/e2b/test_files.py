"""envd's files."""

import gzip
import hashlib
import random

import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, Sandbox

from keiki.guest.entries import STAGING_PREFIX
from tests.e2b.support import (
    address,
    forks_of,
    keyless,
    output,
    refusal,
    resident_bytes,
    start_post,
)
from tests.harness import wait_until

RAW = {"Content-Type": "application/octet-stream"}
MIB = 1 << 20


def test_every_form_of_upload_round_trips(sandbox):
    for size in (0, 19_000, 700_000):
        data = random.Random(size).randbytes(size)
        for form in ({}, {"use_octet_stream": True}, {"gzip": True}):
            sandbox.files.remove("a")
            assert sandbox.files.write("a/b/data", data, **form).path == "/home/user/a/b/data"
            assert sandbox.files.read("a/b/data", format="bytes") == data
        assert sandbox.files.read("~/a/b/data", format="bytes", gzip=True) == data


@pytest.mark.parametrize("mebibytes", [128, pytest.param(1024, marks=pytest.mark.heavy)])
def test_a_large_file_round_trips_in_flat_memory(server, sandbox, mebibytes):
    block = random.Random(0).randbytes(MIB)
    sent, received = hashlib.sha1(), hashlib.sha1()
    baseline = resident_bytes(server)
    peaks = []

    def blocks():
        for number in range(mebibytes):
            chunk = number.to_bytes(4) + block[4:]
            sent.update(chunk)
            peaks.append(resident_bytes(server))
            yield chunk

    sandbox.files.write("large", blocks())
    with sandbox.files.read("large", format="stream") as stream:
        for number, chunk in enumerate(stream):
            received.update(chunk)
            if number % 16 == 0:
                peaks.append(resident_bytes(server))
    assert received.digest() == sent.digest()
    assert max(peaks) - baseline < 48 * MIB


def test_an_upload_that_is_cut_short_leaves_the_old_file(server, sandbox, envd):
    sandbox.files.write("d/kept", "old")

    def staged():
        return output(sandbox, f"ls -A / | grep -cF {STAGING_PREFIX} || true")

    for name in ("kept", "new"):
        headers = {**address(sandbox), **RAW}
        with start_post(server, f"/files?path=d/{name}", headers, b"x" * MIB, length=2 * MIB):
            wait_until(lambda: staged() != "0\n", "the upload to start")
        wait_until(lambda: staged() == "0\n", "the upload to end")

    part = b'--B\r\nContent-Disposition: form-data; name="file"; filename="d/kept"\r\n\r\n'
    multipart = {"Content-Type": "multipart/form-data; boundary=B"}
    refusal(envd.post("/files", content=part + b"x" * MIB, headers=multipart), 400)
    cut = gzip.compress(random.Random(0).randbytes(MIB))[: MIB // 2]
    gzipped = {**RAW, "Content-Encoding": "gzip"}
    refusal(envd.post("/files?path=d/kept", content=cut, headers=gzipped), 400)
    assert output(sandbox, "ls -A d; cat d/kept") == "kept\nold"


def test_names_stay_as_written(sandbox):
    names = ["/tmp/a b;c;d", "/tmp/ü%20+&=?#", "/tmp/back\\slash", "/tmp/$(x)'", "<rel>"]
    written = sandbox.files.write_files([{"path": name, "data": name} for name in names])
    assert [entry.path for entry in written] == [*names[:-1], "/home/user/<rel>"]
    assert [sandbox.files.read(name) for name in names] == names
    sandbox.files.write('/tmp/quote"\nline', "one")
    assert sandbox.files.read('/tmp/quote"\nline') == "one"
    longest = "/tmp" + ("/" + "é" * 127) * 15
    assert sandbox.files.write(longest, "two").path == longest
    assert sandbox.files.read(longest) == "two"


def test_an_upload_that_would_be_stored_altered_is_refused(sandbox, envd):
    def upload(ending):
        head = b"--B\r\nContent-Disposition: form-data; name=file; filename=d/" + ending
        multipart = {"Content-Type": "multipart/form-data; boundary=B"}
        return envd.post("/files", content=head + b"\r\n\r\naGk=\r\n--B--\r\n", headers=multipart)

    assert "utf-8" in refusal(upload(b"caf\xe9"), 400)
    assert "binary" in refusal(upload(b"a\r\nContent-Transfer-Encoding: base64"), 400)
    assert "UTF-8" in refusal(envd.post("/files?path=d/caf%E9", headers=RAW), 400)
    assert not sandbox.files.exists("d")
    assert upload("café".encode()).json()[0]["name"] == "café"


def test_entries_folders_and_metadata(sandbox):
    files = sandbox.files
    assert files.make_dir("d/e")
    assert not files.make_dir("d/e")
    files.write("d/e/f", "four", metadata={"Kind": "test"})
    sandbox.commands.run(r"ln -s e d/link; ln -s nowhere d/broken; touch d/$'\xff'")
    info = files.get_info("d/e/f")
    assert (info.type, info.size, info.permissions) == (FileType.FILE, 4, "-rw-r--r--")
    assert (info.owner, info.mode, info.metadata) == ("user", 0o644, {"kind": "test"})
    link = files.get_info("d/link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, "/home/user/d/e")
    assert len(files.list("d")) == 4
    assert len(files.list("d", depth=2)) == 5

    assert files.rename("d/e/f", "g/h").path == "/home/user/g/h"
    with pytest.raises(InvalidArgumentException):
        files.read("d")
    with pytest.raises(InvalidArgumentException):
        files.remove("")
    files.remove("d")
    assert not files.exists("d")
    with pytest.raises(FileNotFoundException):
        files.read("d/e/f")


def test_a_watcher_reports_changes(sandbox):
    sandbox.files.make_dir("d/e")
    watcher = sandbox.files.watch_dir("d", recursive=True, include_entry=True)
    sandbox.files.write("d/e/f", "text")
    events = wait_until(watcher.get_new_events)
    assert (events[0].name, events[0].type.value) == ("e/f", "create")
    assert events[0].entry.path == "/home/user/d/e/f"
    watcher.stop()


def test_ranges_and_compose(sandbox, envd):
    sandbox.files.write_files([{"path": "a", "data": "01234"}, {"path": "b", "data": "56789"}])
    reply = envd.post("/files/compose", json={"source_paths": ["a", "b"], "destination": "c"})
    assert reply.json() == {"name": "c", "path": "/home/user/c", "type": "file"}
    assert not sandbox.files.exists("a")
    sandbox.commands.run("ln -s c link")
    for asked, text, span in [("2-4", "234", "2-4"), ("7-", "789", "7-9"), ("-2", "89", "8-9")]:
        reply = envd.get("/files?path=link", headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.text) == (206, text)
        assert reply.headers["Content-Range"] == f"bytes {span}/10"
    refusal(envd.get("/files?path=c", headers={"Range": "bytes=10-"}), 416)


def test_a_signed_url_allows_exactly_what_was_signed(server, sandbox):
    (copy,) = forks_of(sandbox, 1)
    with keyless(server) as client:
        for member in (sandbox, copy):
            upload = member.upload_url("id", use_signature_expiration=600)
            client.post(upload, files={"file": ("ignored", member.sandbox_id)}).raise_for_status()
        for member in (sandbox, copy):
            assert client.get(member.download_url("id")).text == member.sandbox_id

        url = sandbox.download_url("id")
        refusal(client.get(url.replace("path=id", "path=other")), 401)
        refusal(client.get(url + "&username=root"), 401)
        refusal(client.get(url + "&path=other"), 400)
        refusal(client.post(url, content=b"", headers=RAW), 401)
        refusal(client.get("/files?path=id"), 401)
        expired = client.get(sandbox.download_url("id", use_signature_expiration=-5))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}
        Sandbox.kill(sandbox.sandbox_id)
        refusal(client.get(url), 401)


def test_a_guests_page_is_only_a_download_and_any_origin_may_fetch_it(server, sandbox):
    sandbox.files.write("page\r\n.html", "<script>alert(1)</script>")
    with keyless(server, {"Origin": "https://app.example"}) as client:
        headers = client.get(sandbox.download_url("page\r\n.html")).headers
        assert client.options("/files").status_code == 204
        assert "Access-Control-Allow-Origin" not in client.get("/v2/sandboxes").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''page%0D%0A.html"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Content-Security-Policy"].startswith("sandbox")
    assert headers["Access-Control-Allow-Origin"] == "*"
