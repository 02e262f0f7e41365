import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyguard import BreakerOpen, Overloaded, Refused
from tests.support.processes import fork_without_hooks, forking, shared_numbers
from tests.support.waiting import wait_until

FORKS = {"python": os.fork, "without-pythons-hooks": fork_without_hooks}


def _trip(breaker, clock):
    while breaker.state == "closed":
        with breaker.permit() as permit:
            permit.fail()
        clock.advance(0.1)


def test_workers_share_one_bucket_exactly(make_guard, workers):
    limiter = make_guard().limiter("shared", "200000/day")
    assert sum(workers.race(4, lambda _: sum(map(limiter.allow, [""] * 100_000)))) == 200_000


def test_racing_inserts_into_a_full_churning_table_make_one_bucket(make_guard, workers):
    # So small that all keys compete for the same entries. Those of `churn` do not last, so they are
    # dropped first, even with a refusal's stamp that a race misplaced and this clock never ages.
    guard = make_guard(max_keys=1)
    once, churn = guard.limiter("once", "1/day"), guard.limiter("churn", "1000/minute")
    # Each racer keeps replacing one key, and all race for every racer's current key.
    racers, rounds = 4, 40_000
    current = shared_numbers(racers)

    def race(index):
        granted = []
        for turn in range(rounds):
            for owner in range(racers):
                churn.allow((index, turn, owner), 1 + turn % 7)
                key = (owner, current[owner])
                if once.allow(key):
                    if key == (owner, current[owner]):
                        granted.append(key)
                    else:
                        once.reset(key)  # its owner may have reset it, so this proves nothing
            current[index] += 1
            once.reset((index, turn))
        return granted

    granted = [key for keys in workers.race(racers, race) for key in keys]
    assert len(granted) == len(set(granted)) > rounds
    assert guard.stats()["keys"]["evictions"] > rounds


def test_exactly_the_probes_get_through_fifty_callers(make_guard, clock, workers):
    breaker = make_guard().breaker("engine", probes=3, recovery=5)
    _trip(breaker, clock)
    clock.advance(5)
    everyone = forking.Barrier(50, timeout=60)

    def call(_):
        everyone.wait()
        try:
            with breaker.permit():
                everyone.wait()
        except BreakerOpen:
            everyone.wait()
            return 0
        return 1

    def worker(index):
        threads = (13, 13, 12, 12)[index]
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(call, range(threads)))

    assert sum(workers.race(4, worker)) == 3
    assert breaker.state == "closed"


def test_worker_that_starts_finds_the_breaker_open_until_its_deadline(
    make_guard, clock, state_dir, workers
):
    def engine():
        return make_guard(state_dir=state_dir).breaker("engine", recovery=10)

    workers.run(lambda: _trip(engine(), clock))  # opened 0.1 s ago
    clock.advance(9.8)
    assert workers.run(lambda: engine().state) == "open"
    clock.advance(0.1)
    assert workers.run(lambda: engine().state) == "half_open"


def test_each_change_is_announced_once_on_the_host(make_guard, clock, workers):
    heard = []
    breaker = make_guard().breaker("engine", on_change=lambda _, *change: heard.append(change))

    def changes(fail):
        def calls(_):
            for _ in range(500):
                try:
                    with breaker.permit() as permit:
                        if fail:
                            permit.fail()
                except Refused:
                    pass
            return heard

        return sorted(change for each in workers.race(4, calls) for change in each)

    for _ in range(5):
        assert changes(fail=True) == [("closed", "open")]
        clock.advance(5)
        assert changes(fail=True) == [("half_open", "open"), ("open", "half_open")]
        clock.advance(5)
        assert changes(fail=False) == [("half_open", "closed"), ("open", "half_open")]
        clock.advance(3600)


@pytest.mark.parametrize("fork", FORKS.values(), ids=FORKS)
def test_forked_worker_has_slots_of_its_own(make_guard, workers, fork):
    breaker = make_guard(clock=None).breaker("engine", concurrency=2)
    parents = breaker.permit()

    def child():
        parents.__exit__(None, None, None)  # not the child's to give back
        _kept = breaker.permit()
        with pytest.raises(Overloaded):
            breaker.permit()
        os._exit(0)  # with its slot

    with pytest.raises(EOFError):
        workers.run(child, fork=fork)
    with wait_until(lambda: _try_permit(breaker)), pytest.raises(Overloaded):
        breaker.permit()


def _try_permit(breaker):
    try:
        return breaker.permit()
    except Refused:
        return None


@pytest.mark.parametrize("held", ["slot", "probe"])
def test_what_a_worker_holds_comes_back_when_it_dies_and_not_when_it_stops(
    make_guard, clock, workers, held
):
    settings = {"concurrency": 1} if held == "slot" else {"probes": 1}
    breaker = make_guard().breaker("engine", **settings)
    if held == "probe":
        _trip(breaker, clock)
        clock.advance(5)
    holder = workers.hold(breaker.permit)
    holder.stop()
    assert workers.run(lambda: _try_permit(breaker)) is None
    assert _try_permit(breaker) is None
    holder.kill()
    wait_until(lambda: _try_permit(breaker))
    assert breaker.state == ("closed" if held == "slot" else "half_open")


def test_stopped_workers_probe_fails_when_it_is_overdue(make_guard, clock, workers):
    breaker = make_guard().breaker("engine", probes=1, successes=1)
    _trip(breaker, clock)
    clock.advance(5)
    workers.hold(breaker.permit).stop()
    clock.advance(30)
    assert breaker.state == "open"
    clock.advance(5)
    with breaker.permit():
        pass
    assert breaker.state == "closed"
