"""The agent's tar reader against `tarfile`'s writer."""

import io
import random
import tarfile

import pytest

from keiki.errors import InvalidError
from keiki.guest.protocol import CHUNK

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def random_files(seed):
    """Long names, and sizes that put a header across the boundary between two chunks."""
    draw = random.Random(seed)
    sizes = [CHUNK - 1024, 0, 1, 511, 512, 513, *(draw.randrange(100_000) for _ in range(20))]

    def name():
        return "".join(draw.choices("aZé -=\n", k=draw.randrange(1, 30)))

    return {f"{name()}/{name()}/{n}{name()}": draw.randbytes(size) for n, size in enumerate(sizes)}


def packed(files, format):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=format) as writer:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            writer.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


async def files_under(agent, folder):
    return {
        entry.path.removeprefix(f"{folder}/"): b"".join(
            [chunk async for chunk in await agent.read_file(entry.path)]
        )
        for entry in await agent.list_dir(folder, depth=9)
        if entry.kind == "file"
    }


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
async def test_what_is_packed_is_unpacked(guest, format):
    files = random_files(format)
    totals = await guest.agent.unpack_tar("/work", packed(files, format))
    assert (totals.files, totals.bytes) == (len(files), sum(map(len, files.values())))
    assert (await files_under(guest.agent, "/work") == files) is True


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
async def test_a_tar_that_is_cut_short_leaves_no_half_file(guest, format):
    files, draw = random_files(format), random.Random(format)
    archive = packed(files, format)
    end = len(archive.rstrip(b"\0"))
    for attempt in range(5):
        with pytest.raises(InvalidError, match="middle of an entry"):
            await guest.agent.unpack_tar(f"/{attempt}", archive[: draw.randrange(end - 1) | 1])
        assert ((await files_under(guest.agent, f"/{attempt}")).items() <= files.items()) is True
    assert "upload" not in await guest.shell("ls -a /")
