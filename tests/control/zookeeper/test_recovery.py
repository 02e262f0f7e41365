"""Lost data, where ZooKeeper differs from Redis: its nodes, and hosts of release 0.1."""

import json

import pytest
from kazoo.security import READ_ACL_UNSAFE

from pyguard._control.zookeeper.store import ZooKeeperStore
from tests.control.fleet.hosts import RULES, connected
from tests.control.fleet.test_recovery import all_come_to, come_back, give, leave, lost, seen_by
from tests.support.released import ReleasedWorker
from tests.support.waiting import wait_until

__all__ = ["lost"]

OLD = """
from pyguard.fleet.zookeeper import recovery
recovery._WAIT = {wait} * 10**9
guard = Guard("test", **{options!r})
def seen():
    return [guard.breaker("engine").state.value, *[rule.name for rule in guard.rules]]
"""


def old_host(fleet, name=None, wait=1):
    worker = fleet.enter_context(ReleasedWorker())
    worker.run(OLD.format(options=fleet.options(name), wait=wait))
    wait_until(lambda: worker.eval("guard.stats()['zookeeper']['connected']"))
    return worker


def test_golden_nodes_are_restored(fleet):
    give(guard := fleet.host(), None, "kept")
    before = {
        path: fleet.client.get(f"{fleet.root}/{path}")
        for path in ("rules", "withdrawn/overrides%2Fengine")
    }
    fleet.lose_tree()
    (claim,) = wait_until(lambda: fleet.children("claims"))
    for path, (data, stat) in before.items():
        assert json.loads(fleet.read(path)) == json.loads(data) | {"restored": stat.mtime / 1000}
    assert (fleet.children("restored"), fleet.read(f"claims/{claim}")) == (
        ["rules"],
        b'{"format": 1}',
    )
    assert seen_by(guard) == ["closed", "kept"]


def test_restored_change_that_an_operator_deletes_is_not_restored_again(lost):
    stale = come_back(lost, "stale")
    lost.delete("rules")
    all_come_to(lost, ["closed"], stale, come_back(lost, "fresh"))


def test_restored_change_that_raced_its_withdrawal_is_void(fleet):
    fleet.write("withdrawn/overrides%2Fengine")
    fleet.write("overrides/engine", b'{"format": 1, "state": "open", "restored": 1000}')
    assert fleet.host().breaker("engine").state == "closed"
    assert fleet.children("overrides") == []


def test_tree_that_is_lost_in_the_middle_of_a_read_takes_no_change_with_it(fleet, monkeypatch):
    give(guard := fleet.host(), "open", "kept")
    fleet.settle(guard)
    fetch, losses = ZooKeeperStore._fetch, []

    def lose_once(store, session, path):
        if session.root == fleet.root and not losses:
            fleet.lose_tree()
            session.invalidate()
            losses.append(True)
        fetch(store, session, path)

    monkeypatch.setattr(ZooKeeperStore, "_fetch", lose_once)
    fleet.client.set(fleet.root, b"")
    wait_until(lambda: losses)
    all_come_to(fleet, ["open", "kept"], guard)


def test_changes_are_not_carried_to_another_chroot(fleet):
    give(guard := fleet.host(name="a"), "open", "old")
    leave(fleet, guard)
    fleet.chroot += "/other"
    fleet.root = f"{fleet.chroot}/pyguard-test"
    assert seen_by(come_back(fleet, "a")) == ["closed"]


def test_host_that_may_not_write_back_keeps_its_entries_and_says_so(lost, logged):
    lost.write("overrides")
    lost.write("restored", acl=READ_ACL_UNSAFE)
    stale = come_back(lost, "stale")
    assert (seen_by(stale), connected(stale)) == (["open", "old"], True)
    assert len(logged('refuses to change node "rules"')) == 1


@pytest.mark.parametrize("publisher", ["old", "new"])
def test_hosts_of_both_releases_keep_their_entries_through_a_loss(fleet, publisher):
    old, new = old_host(fleet), fleet.host()
    if publisher == "new":
        assert new.breaker("engine").force(None)
        give(new, "open", "kept")
    else:
        assert old.eval("guard.breaker('engine').force(None)")
        assert old.eval("guard.breaker('engine').force('open')")
        assert old.eval(f"guard.publish({RULES.format('kept')!r})")
    wait_until(lambda: old.eval("seen()") == seen_by(new) == ["open", "kept"])
    fleet.lose_tree()
    wait_until(lambda: any(fleet.read(f"claims/{each}") for each in fleet.children("claims")))
    all_come_to(fleet, ["open", "kept"], new)
    assert old.eval("seen()") == old_host(fleet).eval("seen()") == ["open", "kept"]
    assert old.eval("guard.breaker('engine').force(None)")
    all_come_to(fleet, ["closed", "kept"], new)


@pytest.mark.parametrize("stale_one", ["old", "new"])
def test_latest_entries_win_whichever_release_has_them(fleet, stale_one):
    def miss_nothing_so_far(release):
        if release == "new":
            leave(fleet, fleet.host(name="new"))
        else:
            old_host(fleet, "old").run("guard.close()")

    give(publisher := fleet.host(), None, "earlier")
    miss = [stale_one, "new" if stale_one == "old" else "old"]
    publisher.close()
    miss_nothing_so_far(miss[0])
    give(publisher := fleet.host(), "open", "later")
    publisher.close()
    miss_nothing_so_far(miss[1])
    wait_until(lambda: fleet.children("hosts") == [])
    fleet.lose_tree()
    new, old = come_back(fleet, "new"), old_host(fleet, "old")
    wait_until(lambda: len(fleet.children("claims")) == 2)
    wait_until(lambda: old.eval("seen()") == seen_by(new) and seen_by(new)[1:] == ["later"])
