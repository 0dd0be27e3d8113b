"""Which policy is in force, seen from a mock of the internet."""

from keiki import Sandbox
from tests.branching.support import fork, run
from tests.network.internet import OTHER, WEB

PROBE = f"for host in {WEB} {OTHER}; do curl -s -m 20 $host >/dev/null; echo -n $?; done"
"""Prints 0 for a host that it reaches, and 7 for one that is refused."""


def test_cut_copies_reach_nothing_and_the_parents_policy_outlasts_them(online):
    parent = Sandbox.create(**online.sdk)
    snapshot = parent.create_snapshot()
    parent.update_network({"deny_out": [OTHER]})

    def mapped(**options):
        return parent.map([PROBE], **options)[0].stdout

    assert mapped() == mapped(keep="all", allow_internet_access=False) == "77"
    assert mapped(keep="all") == mapped(allow_internet_access=True) == "07"
    copy = fork(parent, allow_internet_access=False)
    assert run(copy, PROBE) == run(fork(copy, allow_internet_access=True), PROBE) == "77"
    copy.promote()
    assert run(parent, PROBE) == "07"
    parent.rollback(snapshot)
    assert run(parent, PROBE) == "07"
    parent.update_network({"deny_out": [WEB]})
    assert run(parent, PROBE) == "70"
    parent.kill_tree(snapshots=True)
