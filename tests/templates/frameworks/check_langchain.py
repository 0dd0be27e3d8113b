"""Drives `langchain-e2b` against the server in the environment. See docs/compatibility.md."""

import asyncio

from e2b import AsyncSandbox, Sandbox
from langchain_e2b import AsyncE2BSandbox, E2BSandbox

FILE, BLOB = "/home/user/a b/note.txt", "/home/user/blob"

with Sandbox.create() as sandbox:
    backend = E2BSandbox(sandbox=sandbox)
    done = backend.execute("echo out; echo err >&2; exit 3")
    assert (done.output.split(), done.exit_code) == (["out", "err"], 3), done
    assert backend.execute("sleep 60", timeout=1).exit_code == 124
    assert backend.write(FILE, "one\ntwo é\n").error is None
    assert backend.edit(FILE, "two", "three").occurrences == 1
    assert "three é" in backend.read(FILE).file_data["content"]
    assert [each["path"] for each in backend.ls("/home/user/a b").entries] == [FILE]
    assert len(backend.glob("**/*.txt", "/home/user").matches) == 1
    assert [each["line"] for each in backend.grep("three", "/home/user/a b").matches] == [2]
    assert backend.upload_files([(BLOB, bytes(range(256)))])[0].error is None
    blob, absent = backend.download_files([BLOB, "/absent"])
    assert (blob.content, absent.error) == (bytes(range(256)), "file_not_found")


async def main():
    async with await AsyncSandbox.create() as sandbox:
        backend = AsyncE2BSandbox(sandbox=sandbox)
        assert (await backend.awrite(FILE, "async")).error is None
        assert (await backend.aexecute(f"cat '{FILE}'")).output == "async"


asyncio.run(main())
print("ok")
