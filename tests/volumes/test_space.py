"""What a team's volumes may add up to, and what a crash leaves."""

from concurrent.futures import ThreadPoolExecutor

from keiki.core.access import Access
from tests.e2b.support import refusal
from tests.harness.callers import api_of


def test_a_teams_volumes_stay_within_its_limit(server, name):
    with Access.open(server.data_dir) as access:
        access.create_team(name)
        key = access.create_key(team=name)[1]
    server.cli("teams", "limit", name, "--max-volume-mib", 40)
    api, bearer = api_of(server, key), {"Authorization": f"Bearer {key}"}

    def create(volume):
        return api.post("/volumes", json={"name": volume, "sizeBytes": 16 << 20})

    def change(action, **body):
        return server.crucible.post(f"/volumes/a/{action}", json=body, headers=bearer).status_code

    assert create("a").status_code == 201
    with ThreadPoolExecutor() as pool:
        made, *refused = sorted(pool.map(create, "bcd"), key=lambda reply: reply.status_code)
    assert all("may add up to 40 MiB" in refusal(reply, 429) for reply in refused)
    assert change("clone", to="e") == change("grow", size_bytes=32 << 20) == 403
    api.delete(f"/volumes/{made.json()['volumeID']}").raise_for_status()
    assert change("grow", size_bytes=32 << 20) == 200


async def test_only_a_volume_that_was_never_recorded_is_dropped(engine):
    store, names = engine.volumes, ("orphan", "recorded", "claimed")
    for name in names:
        await store.create(name, 16 << 20)
    store.claim("claimed")
    store.drop_unclaimed({"recorded"})
    store.drop_unclaimed(())
    assert [store._image(name).exists() for name in names] == [False, True, True]
    for name in names:
        await store.delete(name)
