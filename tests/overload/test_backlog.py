"""The backlog of the thread pools gives a flood away at once, but only if it is the requests'."""

import pytest

from tests.overload.simulated_pool import (
    DEADLINE,
    SEEDS,
    UNLIMITED,
    Service,
    exponential,
    fixed,
    mixed,
    steps,
)

JOBS = {  # how many calls of a background job wait for its executor
    "standing": lambda now: 40,
    "one batch": lambda now: max(0, int(1000 - 200 * (now - 5))) if now > 5 else 0,
    "batches": lambda now: int(60 - 60 * (now % 1)),
    "growing": lambda now: int(3 * now),
}
SERVICES = {
    "quick": (exponential(0.05), steps(200)),
    "slow": (exponential(1), steps(100)),
    "long polls": (mixed(0.02, 10, 0.3), steps(100)),
    "busier": (fixed(0.5), steps(50, 6, 200)),
}


@pytest.fixture(params=SEEDS, ids="seed{}".format)
def service(request, door):
    return lambda *args, door=door, **more: Service(door, request.param, *args, **more)


@pytest.mark.parametrize("pool", [4, 40])
@pytest.mark.parametrize("times", [3, 10])
def test_onset_of_a_flood_loses_next_to_nothing(service, pool, times):
    capacity = pool / 0.05
    found = service(pool, fixed(0.05), threads=pool)
    found.run(steps(capacity / 2, 3, capacity * times), 5)
    assert max(found.times(3, 5)) < DEADLINE
    assert found.good(3, 5) > 0.9 * capacity


@pytest.mark.parametrize("pool", [4, 40])
@pytest.mark.parametrize("work", [fixed, exponential])
def test_threads_at_70_percent_shed_next_to_nothing(service, pool, work):
    found = service(pool, work(0.05), threads=pool).run(steps(14 * pool), 240 / pool**0.8)
    assert len(found.shed) <= (0 if work is fixed else 0.002 * found.offered)


@pytest.mark.parametrize("pool", [4, 40])
@pytest.mark.parametrize("rate", [1, 7], ids=["quiet", "busy"])
def test_burst_that_fits_is_served(service, pool, rate):
    found = service(pool, fixed(0.05), threads=pool)
    for _ in range(4 * pool):
        found.at(3, found.arrive)
    assert found.run(steps(rate * pool), 5).shed == []


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", SERVICES)
def test_job_that_fills_another_executor_sheds_nothing(service, door, kind, job):
    work, load = SERVICES[kind]
    found = service(UNLIMITED, work, door=lambda _: door(lambda: JOBS[job](found.now)))
    assert found.run(load, 15).shed == []


@pytest.mark.parametrize(("start", "pace"), [(0, 30), (5, 30), (0, 300)])
@pytest.mark.parametrize("kind", SERVICES)
def test_job_that_grows_in_step_by_chance_costs_little(service, door, kind, start, pace):
    def waiting():
        return int(pace * max(0, found.now - start))

    work, load = SERVICES[kind]
    found = service(UNLIMITED, work, door=lambda _: door(waiting))
    # Thirty long polls begin each second, which looks just like thirty calls to a hung pool.
    most = 0.25 if (kind, pace) == ("long polls", 30) else 0.05
    assert len(found.run(load, 15).shed) < most * found.offered


@pytest.mark.parametrize("pool", [4, 40])
@pytest.mark.parametrize("rate", [0.5, 7], ids=["quiet", "busy"])
@pytest.mark.parametrize("seconds", [0.1, 0.3])
def test_burst_that_fits_is_served_if_it_is_spread_out(service, pool, rate, seconds):
    found = service(pool, fixed(0.05), threads=pool).run(steps(rate * pool), 10)
    count = round(20 * pool * (seconds + 0.12))  # the last waits 0.12 s
    for number in range(count):
        found.at(10 + seconds * number / count, found.arrive)
    assert found.run(steps(0.1), 12).shed == []
