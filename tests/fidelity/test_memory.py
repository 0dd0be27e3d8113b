"""Memory behaves in a copy as it would have in the source."""

from tests.fidelity.driver import three_generations


async def test_every_kind_of_mapping_keeps_its_semantics(box):
    await box.serve("mappings.py")
    for member in await three_generations(box, lambda member: member.ask("wait"), width=1):
        assert await member.ask("check") >= 15


async def test_large_shared_memory_is_not_copied_by_a_restore(box):
    await box.serve("segments.py")
    _, *copies = await three_generations(box, width=1)
    for copy in copies:
        # One of the four has seals, which only a memfd can have.
        assert 9 < copy.machine.berth.origin.manifest.memory.plain_bytes >> 20 < 18
