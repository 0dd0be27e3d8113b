from keiki import Sandbox
from tests.branching.support import fork, run


def test_the_tree_skips_the_dead_and_dies_from_any_node(sandbox):
    middle = fork(sandbox)
    leaf = fork(middle, metadata={"role": "leaf"})
    snapshot = middle.create_snapshot("lineage-test")
    restored, other = Sandbox.create(snapshot.snapshot_id), fork(sandbox)
    other.pause()
    names = {each.sandbox_id: name for name, each in locals().items() if isinstance(each, Sandbox)}
    names[Sandbox.lineage(snapshot.snapshot_id)[0].id] = "snapshot"

    def tree():
        return [(names[node.id], names.get(node.parent_id)) for node in sandbox.lineage()]

    assert tree() == [
        *(("sandbox", None), ("middle", "sandbox"), ("leaf", "middle")),
        *(("snapshot", "middle"), ("restored", "snapshot"), ("other", "sandbox")),
    ]
    run(leaf, "head -c 3M /dev/urandom >file")
    hog = "import os, time; heap = b'x' * (40 << 20); os.fork() or time.sleep(99)"
    run(leaf, f'python3 -c "{hog}" &>/dev/null')
    nodes = {names.get(node.id): node for node in Sandbox.lineage()}
    assert nodes["leaf"].metadata == {"role": "leaf"}
    assert nodes["leaf"].disk_bytes >= 3 << 20 > nodes["middle"].disk_bytes
    assert nodes["leaf"].private_memory_bytes >= 40 << 20 > nodes["middle"].private_memory_bytes
    assert nodes["restored"].shared_memory_bytes > 0
    assert (nodes["other"].state, nodes["snapshot"].name) == ("paused", snapshot.snapshot_id)

    middle.kill()
    assert tree()[:3] == [("sandbox", None), ("leaf", "sandbox"), ("snapshot", "sandbox")]
    killed = sandbox.kill_tree(keep_root=True)
    assert sorted(map(names.get, killed.sandboxes)) == ["leaf", "other", "restored"]
    assert tree() == [("sandbox", None), ("snapshot", "sandbox")]
    killed = sandbox.kill_tree(snapshots=True)
    assert [names[each] for each in killed.sandboxes + killed.snapshots] == ["sandbox", "snapshot"]
    assert not names.keys() & {node.id for node in Sandbox.lineage(disk=False)}
