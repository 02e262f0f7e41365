"""The live config survives the loss of ZooKeeper's data, and stale entries are not restored.

A closed guard is a disconnected host: the next guard of its name finds its memory as it was left.
"""

import json

import pytest
from kazoo.security import READ_ACL_UNSAFE

from pyguard._control.zookeeper.reconciler import Reconciler
from tests.control.zookeeper.fleet import RULES, connected, rule_names
from tests.support.waiting import wait_until

WAIT, DAY = 15, 86_400


def seen_by(guard):
    return [guard.breaker("engine").state, *rule_names(guard)]


def force(guard, name, state, duration=None):
    """On a slow machine, the call may give up before ZooKeeper has the change."""
    wait_until(lambda: guard.breaker(name).force(state, duration=duration))


def give(guard, state, rules):
    force(guard, "engine", state)
    wait_until(lambda: guard.publish(rules and RULES.format(rules)))


def leave(fleet, guard):
    fleet.settle(guard)
    guard.close()
    wait_until(lambda: fleet.children("hosts") == [])


def come_back(fleet, name):
    """Its memory may still say that it is connected."""
    guard = fleet.host(name=name)
    fleet.settle(guard)
    return guard


def all_come_to(fleet, expected, *guards):
    guards = [*guards, fleet.host()]
    wait_until(lambda: all(seen_by(each) == expected for each in guards))
    fleet.settle(*guards)
    assert [seen_by(each) for each in guards] == [expected] * len(guards)


def await_restoration(fleet):
    wait_until(lambda: fleet.read(f"claims/{fleet.children('claims')[-1]}"))


@pytest.fixture
def lost(fleet):
    """The host "stale" missed a release and new rules. The host "fresh" did not."""
    for name, state, rules in [("stale", "open", "old"), ("fresh", None, "new")]:
        give(guard := fleet.host(name=name), state, rules)
        leave(fleet, guard)
    fleet.lose_tree()
    return fleet


def test_changes_stay_in_force_and_are_put_back(fleet, clock, logged):
    guards = fleet.of(2)
    give(guards[0], "open", "kept")
    force(guards[0], "timed", "open", "1h")
    force(guards[0], "ended", "open", "10s")
    fleet.settle(*guards)
    before = {
        path: fleet.client.get(f"{fleet.root}/{path}") for path in ("rules", "overrides/timed")
    }
    fleet.lose_tree()
    fleet.settle(*guards)
    assert [seen_by(each) for each in guards] == [["open", "kept"]] * 2
    assert fleet.read("rules") is None

    clock.advance(WAIT)
    await_restoration(fleet)
    all_come_to(fleet, ["open", "kept"], *guards)
    assert set(fleet.children("overrides")) & {"engine", "timed", "ended"} == {"engine", "timed"}
    for path, (data, stat) in before.items():
        assert json.loads(fleet.read(path)) == json.loads(data) | {"restored": stat.mtime / 1000}
    assert len(logged("lost its data")) == 2
    assert logged("the rules in the code apply") == []

    give(guards[1], None, None)
    all_come_to(fleet, ["closed"], *guards)


def test_stale_host_that_comes_first_revives_nothing(lost, clock):
    stale = come_back(lost, "stale")
    clock.advance(WAIT - 1)
    fresh = come_back(lost, "fresh")
    clock.advance(1)
    lost.settle(stale, fresh)
    assert (lost.read("rules"), lost.read("overrides/engine")) == (None, None)
    clock.advance(WAIT - 1)
    all_come_to(lost, ["closed", "new"], stale, fresh)


def test_stale_host_that_comes_last_revives_nothing(lost, clock):
    fresh = come_back(lost, "fresh")
    clock.advance(WAIT)
    await_restoration(lost)
    leave(lost, fresh)
    all_come_to(lost, ["closed", "new"], come_back(lost, "stale"))


def test_host_that_never_held_a_change_knows_better_than_a_stale_one(fleet, clock):
    give(stale := fleet.host(name="stale"), "open", "old")
    leave(fleet, stale)
    for path in ("rules", "overrides/engine"):
        fleet.client.delete(f"{fleet.root}/{path}")
    empty = fleet.host()
    fleet.lose_tree()
    fleet.settle(empty)
    stale = come_back(fleet, "stale")
    clock.advance(WAIT)
    all_come_to(fleet, ["closed"], stale, empty)


def test_fresh_host_that_comes_late_puts_right_what_a_stale_one_restored(lost, clock):
    stale = come_back(lost, "stale")
    clock.advance(WAIT)
    await_restoration(lost)
    fresh = come_back(lost, "fresh")
    assert seen_by(fresh) == ["closed", "new"]
    clock.advance(WAIT)
    all_come_to(lost, ["closed", "new"], stale, fresh)


def test_restored_change_that_an_operator_deletes_is_not_restored_again(lost, clock):
    stale = come_back(lost, "stale")
    clock.advance(WAIT)
    await_restoration(lost)
    lost.client.delete(f"{lost.root}/rules")
    fresh = come_back(lost, "fresh")
    clock.advance(WAIT)
    await_restoration(lost)
    all_come_to(lost, ["closed"], stale, fresh)


def test_stale_host_drops_its_changes_if_the_better_informed_one_is_gone(lost, clock, logged):
    leave(lost, come_back(lost, "fresh"))
    stale = come_back(lost, "stale")
    clock.advance(2 * WAIT)
    all_come_to(lost, ["closed"], stale)
    assert '"overrides/engine"' in logged('no longer in force: "rules"')[0]
    fresh = come_back(lost, "fresh")  # its wait was not begun anew with the worker
    all_come_to(lost, ["closed", "new"], stale, fresh)


def test_host_that_was_disconnected_for_over_a_day_restores_nothing(lost, clock, logged):
    clock.advance(DAY + 1)
    all_come_to(lost, ["closed"], come_back(lost, "stale"))
    assert logged("disconnected for over a day")


@pytest.mark.parametrize("is_host_there", [True, False])
def test_what_is_published_in_the_new_tree_wins(lost, clock, is_host_there):
    stale = come_back(lost, "stale") if is_host_there else None
    give(lost.host(), None, "newest")
    stale = stale or come_back(lost, "stale")
    wait_until(lambda: seen_by(stale) == ["closed", "newest"])
    clock.advance(WAIT)
    await_restoration(lost)
    all_come_to(lost, ["closed", "newest"], stale)


def test_change_that_came_and_went_in_the_new_tree_is_not_restored(lost, clock):
    fresh = come_back(lost, "fresh")
    force(fresh, "engine", "open")
    lost.settle(fresh)
    lost.client.delete(f"{lost.root}/overrides/engine")
    lost.settle(fresh)
    clock.advance(WAIT)
    await_restoration(lost)
    all_come_to(lost, ["closed", "new"], fresh)


def test_restored_change_that_raced_its_withdrawal_is_void(fleet):
    fleet.write("withdrawn/overrides%2Fengine")
    fleet.write("overrides/engine", b'{"format": 1, "state": "open", "restored": 1000}')
    assert fleet.host().breaker("engine").state == "closed"
    assert fleet.children("overrides") == []


def test_change_that_waited_is_compared_with_when_a_restored_one_was_given(
    fleet, clock, zookeeper_proxy, monkeypatch
):
    monkeypatch.setattr("pyguard._control.zookeeper.reconciler._LATE_SECONDS", 0)
    zookeeper_proxy.cut()
    cut_off, other = fleet.host(hosts=zookeeper_proxy.hosts, wait=False), fleet.host()
    assert not cut_off.publish(RULES.format("earlier"))
    give(other, "open", "later")
    fleet.settle(other)
    assert not cut_off.breaker("engine").force(None)
    fleet.lose_tree()
    fleet.settle(other)
    clock.advance(WAIT)
    await_restoration(fleet)
    zookeeper_proxy.restore()
    all_come_to(fleet, ["closed", "later"], cut_off, other)


def test_tree_that_is_lost_in_the_middle_of_a_pass_takes_no_change_with_it(fleet, monkeypatch):
    give(guard := fleet.host(), "open", "kept")
    fleet.settle(guard)
    send, losses = Reconciler._send_changes, []

    def lose_once(reconciler, session, *more):
        send(reconciler, session, *more)
        if session.root == fleet.root and not losses:
            fleet.lose_tree()
            session.invalidate()
            losses.append(True)

    monkeypatch.setattr(Reconciler, "_send_changes", lose_once)
    wait_until(lambda: losses)
    fleet.settle(guard)
    assert seen_by(guard) == ["open", "kept"]


def test_changes_are_not_carried_to_another_chroot(fleet):
    give(guard := fleet.host(name="a"), "open", "old")
    leave(fleet, guard)
    fleet.chroot += "/other"
    fleet.root = f"{fleet.chroot}/pyguard-test"
    assert seen_by(come_back(fleet, "a")) == ["closed"]


def test_host_that_may_not_write_a_candidate_applies_the_new_tree(lost, logged):
    lost.write("overrides")
    lost.write("claims", acl=READ_ACL_UNSAFE)
    stale = come_back(lost, "stale")
    assert (seen_by(stale), connected(stale)) == (["closed"], True)
    assert len(logged("an ACL forbids")) == 1
