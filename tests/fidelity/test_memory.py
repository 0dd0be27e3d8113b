"""Memory behaves in a copy as it would have in the source."""

from tests.fidelity.driver import three_generations


async def test_every_kind_of_mapping_keeps_its_semantics(box):
    await box.serve("mappings.py")
    for member in await three_generations(box, lambda member: member.ask("wait"), width=1):
        assert await member.ask("check") >= 15
