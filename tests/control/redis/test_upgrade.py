"""Release 0.1 keeps live config on the host, even with Redis. Programs may differ in that too."""

import pytest

from pyguard import Guard
from tests.control.fleet.hosts import RULES, connected, rule_names
from tests.control.fleet.test_recovery import give, seen_by
from tests.support.released import ReleasedWorker
from tests.support.waiting import wait_until

SEEN = "[guard.breaker('engine').state.value, *[rule.name for rule in guard.rules]]"


@pytest.fixture
def fleet(fleet):
    fleet._clock = None  # a worker of the release has the real one
    return fleet


def old_worker(fleet, more=""):
    """A worker of the host "a", on which it has set rules and an override."""
    old = fleet.enter_context(ReleasedWorker())
    old.run(f"guard = Guard('test', {more} **{fleet.options('a')!r})")
    assert old.eval(
        f"guard.publish({RULES.format('own')!r}) and guard.breaker('engine').force('open')"
    )
    return old


@pytest.mark.parametrize("is_beside", [True, False])
def test_entries_of_the_release_stay_on_their_host_until_the_fleet_has_its_own(
    fleet, logged, is_beside
):
    old = old_worker(fleet)
    if not is_beside:
        old.exit()
    new, other = fleet.host(name="a"), fleet.host()
    fleet.settle(new, other)
    fleet.lose_tree()
    fleet.settle(new, other)
    assert (seen_by(new), seen_by(other)) == (["open", "own"], ["closed"])
    assert len(logged('"rules" applies on this host only')) == 1
    assert other.breaker("engine").force(None)
    wait_until(lambda: seen_by(new) == ["closed", "own"])
    assert other.publish(RULES.format("shared"))
    wait_until(lambda: seen_by(new) == ["closed", "shared"])
    assert not is_beside or old.eval(SEEN) == ["closed", "shared"]


def test_host_that_is_upgraded_late_takes_what_the_fleet_has(fleet):
    old_worker(fleet).exit()
    assert fleet.host().publish(RULES.format("shared"))
    assert seen_by(fleet.host(name="a")) == ["open", "shared"]


def test_change_by_a_worker_of_the_release_holds_on_its_host_until_the_fleets_next(fleet):
    new, other = fleet.host(name="a"), fleet.host()
    give(other, None, "shared")
    fleet.settle(new)
    old = old_worker(fleet)
    fleet.settle(new, other)
    assert (old.eval(SEEN), seen_by(other)) == (["open", "own"], ["closed", "shared"])
    give(other, "closed", "next")
    wait_until(lambda: old.eval(SEEN) == ["closed", "next"])


def test_reset_clears_the_hosts_own_entries(fleet):
    old_worker(fleet)
    new = fleet.host(name="a")
    new.reset()
    assert seen_by(new) == ["closed"]


def test_elected_worker_of_the_release_does_not_cut_the_host_off(fleet):
    old = old_worker(fleet, "overload=Overload(None),")
    wait_until(lambda: old.eval("guard.stats()['overload']['memory']"))
    assert fleet.host(name="a", overload={"max_wait": None}).breaker("other").force("open")


def test_program_with_only_redis_leaves_the_host_to_one_with_zookeeper(fleet, zookeeper_fleet):
    both = fleet.options("a", zookeeper=zookeeper_fleet.options()["zookeeper"])
    with Guard("test", **both) as service:
        assert service.publish(RULES.format("kept"))
    job = fleet.host(name="a")
    fleet.settle(job)
    assert (rule_names(job), fleet.read("rules")) == (["kept"], None)
    with Guard("test", **both) as service:
        wait_until(lambda: connected(service) and zookeeper_fleet.children("hosts"))
        wait_until(
            lambda: job.breaker("engine").force("open") and zookeeper_fleet.children("overrides")
        )
        assert seen_by(job) == ["open", "kept"]


def test_program_without_overload_leaves_the_host_to_one_that_scales(fleet):
    fleet.host(name="a")
    service = fleet.host(name="a", overload={"max_wait": None, "sampler": lambda: (0.5, 0.25)})
    wait_until(lambda: service.stats()["overload"]["memory"] == 0.25)
