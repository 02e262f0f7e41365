"""The live config survives the loss of the store's data, and stale entries are not restored.

A closed guard is a disconnected host: the next guard of its name finds its memory as it was left.
"""

import pytest

from tests.control.fleet.hosts import RULES, rule_names
from tests.support.waiting import wait_until

DAY = 86_400


def seen_by(guard):
    return [guard.breaker("engine").state, *rule_names(guard)]


def force(guard, name, state, duration=None):
    """On a slow machine, the call may give up before the store has the change."""
    wait_until(lambda: guard.breaker(name).force(state, duration=duration))


def give(guard, state, rules):
    force(guard, "engine", state)
    wait_until(lambda: guard.publish(rules and RULES.format(rules)))


def leave(fleet, guard):
    fleet.settle(guard)
    guard.close()
    if fleet.store == "ZooKeeper":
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


@pytest.fixture
def lost(fleet):
    """The host "stale" missed a release and new rules. The host "fresh" did not."""
    for name, state, rules in [("stale", "open", "old"), ("fresh", None, "new")]:
        give(guard := fleet.host(name=name), state, rules)
        leave(fleet, guard)
    fleet.lose_tree()
    return fleet


def test_changes_stay_in_force_and_are_written_back_with_their_versions(fleet, clock, logged):
    guards = fleet.of(2)
    give(guards[0], "open", "kept")
    force(guards[0], "timed", "open", "1h")
    force(guards[0], "ended", "open", "10s")
    force(guards[0], "released", None)
    fleet.settle(*guards)
    clock.advance(15)
    versions = {path: fleet.version(path) for path in ("rules", "overrides/timed")}
    fleet.lose_tree()
    wait_until(lambda: len(logged("lost its data")) == 2)
    all_come_to(fleet, ["open", "kept"], *guards)
    assert fleet.children("overrides") == ["engine", "timed"]
    assert {"overrides/ended", "overrides/released"} <= set(fleet.withdrawn())
    assert {path: fleet.version(path) for path in versions} == versions
    assert len(logged("lost its data")) == 2
    assert logged("the rules in the code apply") == []

    give(guards[1], None, None)
    all_come_to(fleet, ["closed"], *guards)


@pytest.mark.parametrize("order", [("stale", "fresh"), ("fresh", "stale")])
def test_latest_version_wins_whichever_host_comes_first(lost, order):
    guards = [come_back(lost, name) for name in order]
    all_come_to(lost, ["closed", "new"], *guards)


def test_stale_host_revives_nothing_though_the_fresh_one_has_gone(lost):
    leave(lost, come_back(lost, "fresh"))
    all_come_to(lost, ["closed", "new"], come_back(lost, "stale"))


def test_entry_that_is_deleted_by_hand_goes_and_stays_gone_after_a_loss(fleet):
    give(stale := fleet.host(name="stale"), "open", "old")
    leave(fleet, stale)
    witness = fleet.host()
    for path in ("rules", "overrides/engine"):
        fleet.delete(path)
    all_come_to(fleet, ["closed"], witness)
    fleet.lose_tree()
    wait_until(lambda: "rules" in fleet.withdrawn())
    all_come_to(fleet, ["closed"], come_back(fleet, "stale"), witness)


def test_host_that_missed_a_deletion_follows_the_store(fleet):
    give(guard := fleet.host(name="a"), "open", "old")
    leave(fleet, guard)
    fleet.delete("rules")
    all_come_to(fleet, ["open"], come_back(fleet, "a"))


def test_host_that_was_disconnected_for_over_a_day_restores_nothing(lost, clock, logged):
    clock.advance(DAY + 1)
    all_come_to(lost, ["closed"], come_back(lost, "stale"))
    assert len(logged("disconnected for over a day")) == 2  # one for each entry
    assert logged('no longer in force: "rules"')


def test_what_is_published_in_the_new_root_wins(lost):
    give(lost.host(), None, "newest")
    all_come_to(lost, ["closed", "newest"], come_back(lost, "stale"), come_back(lost, "fresh"))


def test_change_that_waited_is_compared_with_when_a_restored_one_was_given(
    fleet, proxy, monkeypatch
):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    proxy.cut()
    cut_off, other = fleet.host(hosts=proxy.hosts, wait=False), fleet.host()
    assert not cut_off.publish(RULES.format("earlier"))
    give(other, "open", "later")
    fleet.settle(other)
    assert not cut_off.breaker("engine").force(None)
    fleet.lose_tree()
    wait_until(lambda: fleet.read("rules"))
    proxy.restore()
    all_come_to(fleet, ["closed", "later"], cut_off, other)


def test_change_that_waited_loses_to_a_later_one_that_is_restored_after_it(
    fleet, proxy, monkeypatch
):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    proxy.cut()
    with fleet.host(name="cut off", hosts=proxy.hosts, wait=False) as cut_off:
        assert not cut_off.publish(RULES.format("earlier"))
    give(other := fleet.host(name="other"), None, "later")
    leave(fleet, other)
    fleet.lose_tree()
    all_come_to(fleet, ["closed", "later"], come_back(fleet, "cut off"), come_back(fleet, "other"))
