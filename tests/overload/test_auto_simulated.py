"""The estimator in front of simulated pools, under ``"auto"`` and with no rule."""

from collections import deque
from functools import partial

import pytest

from tests.overload.simulated_pool import (
    HEALTHY,
    LOADS,
    SEEDS,
    UNLIMITED,
    AutoDoor,
    Service,
    changing,
    exponential,
    fixed,
    steps,
)

only_auto = pytest.mark.parametrize("door", ["auto"], indirect=True)


@pytest.fixture(params=SEEDS, ids="seed{}".format)
def service(request, door):
    return lambda *args, seed=request.param, **more: Service(door, seed, *args, **more)


def auto(found):
    return found.door.guard.stats()["rules"]["all"]["auto"]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("work", HEALTHY)
def test_service_with_no_queue_sheds_nothing(service, work, load):
    assert service(UNLIMITED, HEALTHY[work]).run(LOADS[load], 20).shed == []


@pytest.mark.parametrize(
    ("work", "load", "seed"),
    [
        ("lognormal", "ramp", 7),
        ("pareto", "ramp", 6),
        ("half slow", "ramp", 5),
        ("half slow", "pulses", 10),
    ],
)
def test_slow_requests_that_come_together_by_chance_are_no_queue(service, work, load, seed):
    assert service(UNLIMITED, HEALTHY[work], seed=seed).run(LOADS[load], 20).shed == []


@pytest.mark.parametrize(("pool", "seed", "most"), [(4, 8, 0.002), (4, 9, 0.002), (2, 3, 0.015)])
def test_queue_that_comes_by_chance_costs_little(service, pool, seed, most):
    found = service(pool, exponential(0.05), seed=seed).run(steps(14 * pool), 400 / pool**0.8)
    assert len(found.shed) < most * found.offered


@pytest.mark.parametrize("pool", [1, 4, 40])
@pytest.mark.parametrize("work", [fixed, exponential])
def test_pool_at_70_percent_sheds_next_to_nothing(service, pool, work):
    mean = 0.05 if pool > 1 else 0.01
    found = service(pool, work(mean)).run(steps(0.7 * pool / mean), 400 / pool**0.8 * mean / 0.05)
    assert len(found.shed) < 0.002 * found.offered


def test_burst_that_clears_within_max_wait_is_served(service):
    found = service(4, fixed(0.05))
    for _ in range(18):
        found.at(5, found.arrive)
    assert found.run(steps(30), 10).shed == []


@pytest.mark.parametrize("times", [1.5, 3, 10])
@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
@pytest.mark.parametrize(("pool", "work"), [(4, fixed), (4, exponential), (8, fixed), (1, fixed)])
def test_overloaded_pool_keeps_its_throughput(service, pool, work, start, times):
    capacity = pool / 0.05
    found = service(pool, work(0.05)).run(steps(capacity / 2, start, capacity * times), start + 40)
    settled = 5 if times > 1.5 or isinstance(found.door, AutoDoor) else 15  # it is stricter
    assert found.good(start + settled, start + 40) > 0.9 * capacity


@only_auto
@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
def test_limit_comes_within_a_few_service_times(service, start):
    assert service(4, fixed(0.05)).run(steps(40, start, 800), start + 1).shed[0] < start + 0.25


@only_auto
@pytest.mark.parametrize("times", [3, 10])
@pytest.mark.parametrize(("start", "clear"), [(0, 25), (5, 9)], ids=["cold", "warm"])
def test_requests_that_queue_twice_are_limited_too(service, times, start, clear):
    found = service(4, fixed(0.05), passes=2).run(steps(40, start, 80 * times), clear + 15)
    assert found.good(clear, clear + 15) > 0.85 * 80


@pytest.mark.parametrize("passes", [1, 2, 3])
@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
def test_pool_behind_threads_is_good_within_three_seconds(service, start, passes):
    found = service(4, fixed(0.1), passes=passes, threads=40).run(steps(20, start, 400), start + 8)
    assert found.good(start + 3, start + 8) > 0.9 * 40


@only_auto
@pytest.mark.parametrize("work", [fixed, exponential])
@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
def test_high_priority_is_served_in_a_flood(service, work, start):
    found = service(4, work(0.05), threads=40).offer(steps(20), 30, "/high")
    found.run(steps(20, start, 800), 30)
    assert found.served("/high", since=start + 3) >= 0.99
    assert found.good(start + 3, 30) > 0.9 * 80


@only_auto
@pytest.mark.parametrize("passes", [2, 3])
@pytest.mark.parametrize("before", [40, 240], ids=["calm", "overloaded"])
def test_new_worker_tells_a_surge_by_what_the_last_one_saw(door, state_dir, before, passes):
    def worker(passes):
        return Service(partial(door, state_dir=state_dir), 0, 4, fixed(0.05), passes=passes)

    worker(1).run(steps(before), 5).door.guard.close()
    found = worker(passes).run(steps(800), 10)
    assert found.shed[0] < 0.25
    assert found.good(5, 10) > 0.8 * 80


@only_auto
def test_new_worker_of_a_slower_release_sheds_nothing(door, state_dir):
    for seconds in (0.05, 2):
        found = Service(partial(door, state_dir=state_dir), 0, UNLIMITED, fixed(seconds))
        assert found.run(steps(200), 8).shed == []


def test_long_overload_is_never_learnt_as_normal(service):
    found = service(4, exponential(0.05)).run(steps(240), 300)
    assert found.latency(250, 300) < 0.2
    assert found.good(250, 300) > 0.93 * 80


@only_auto
def test_slowly_growing_queue_is_cut(service):
    assert service(4, fixed(0.05)).run(steps(40, 5, 86), 60).good(30, 60) > 0.93 * 80


def test_slowly_growing_backlog_of_threads_is_cut(service):
    found = service(4, fixed(0.05), threads=40).run(steps(40, 5, 86), 60)
    assert found.good(30, 60) > 0.93 * 80


@pytest.mark.parametrize("seed", [0, 4])
def test_queue_is_found_behind_requests_that_bypass_it(service, seed):
    found = service(4, fixed(0.05), bypass=0.5, seed=seed).run(steps(80, 5, 480), 40)
    assert found.good(20, 40) > 0.85 * 80


def test_spike_is_forgotten(service):
    found = service(4, fixed(0.05)).run(steps(56, 5, 800, 10, 56), 60)
    assert found.good(12, 22) > 0.9 * 56
    assert sum(when > 12 for when in found.shed) <= 5
    assert not found.door.is_limited()


def test_pool_that_slows_keeps_its_new_capacity_and_recovers(service):
    found = service(4, changing(0.05, 5, 0.25, 25, 0.05)).run(steps(56), 35)
    assert found.good(9, 25) > 0.85 * 16
    assert found.good(27, 35) > 0.9 * 56


@pytest.mark.parametrize("seed", [0, 4])
def test_pool_that_slows_under_overload_is_not_throttled(service, seed):
    found = service(16, changing(0.05, 10, 0.25), seed=seed).run(steps(700), 30)
    assert found.good(15, 30) > 0.85 * 64
    if isinstance(found.door, AutoDoor):
        assert 0.13 < auto(found)["baseline"] < 0.3  # it decays between experiments


def test_pool_that_speeds_up_under_overload_gets_a_short_queue_again(service):
    found = service(4, changing(0.25, 20, 0.05)).run(steps(240), 90)
    assert found.latency(80, 90) < 0.2


@only_auto
def test_hung_requests_do_not_keep_the_others_out(service):
    found = service(4, fixed(0.05)).run(steps(400), 5)
    found.events.clear()  # none of those in flight will ever end
    hung, found.queue, found.free = found.queue, deque(), 4
    assert found.run(steps(40), 20).good(10, 20) > 0.85 * 40
    assert auto(found)["in_flight"] >= len(hung) > 0


@only_auto
def test_what_was_learnt_survives_publishing(service):
    found = service(4, fixed(0.05)).run(steps(400), 4)
    before = auto(found)
    assert 8 <= before["limit"] <= 16
    found.door.guard.publish('[[rules]]\nname = "all"\nconcurrency = "auto"\nrate = "9999/second"')
    assert auto(found) == before
    assert found.run(steps(400), 6).good(4, 6) > 0.85 * 80
