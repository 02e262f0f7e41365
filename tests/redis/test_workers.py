"""Workers of one host, of which only some can reach Redis."""

import pytest

from pyguard import Guard
from pyguard.metrics import GuardCollector
from tests.redis.hosts import connect, make_host, state, wait_for_redis
from tests.support.waiting import wait_until

__all__ = ["make_host"]


@pytest.fixture
def make_worker(make_guard, state_dir):
    return lambda url: make_guard(redis=url, redis_timeout=20, state_dir=state_dir, clock=None)


def connected_worker(url):
    guard = Guard("test", redis=url, redis_timeout=20, max_keys=1000)
    connect(guard)
    return guard


def health(guard):
    """What ``stats()`` and the metric say."""
    found = state(guard)
    [up] = [each for each in GuardCollector(guard).collect() if each.name == "pyguard_redis_up"]
    return found["connected"], found["in_outage"], [sample.value for sample in up.samples]


UNKNOWN, UP, DOWN = (False, False, []), (True, False, [1]), (False, True, [0])


def test_worker_that_is_cut_off_shares_one_burst_with_the_others(
    redis_server, redis_proxy, make_worker
):
    redis_proxy.cut()
    guards = make_worker(redis_proxy.url), make_worker(redis_server.url)
    cut_off, connected = (guard.limiter("ten", "10/day") for guard in guards)
    assert cut_off.allow("key")
    wait_until(lambda: state(guards[0])["outages"])
    connect(guards[1])
    served = [
        sum(cut_off.allow("key") for _ in range(10)) + connected.allow("key") for _ in range(12)
    ]
    assert served == [9] + [0] * 11


def test_reset_elsewhere_applies_just_after_an_outage(redis_server, make_host):
    redis_server.stop()
    guard = make_host(redis_server.url)
    limiter = guard.limiter("daily", "1000/day")
    assert limiter.allow("another key")
    redis_server.start()
    wait_for_redis(guard)
    assert [limiter.allow("key", cost) for cost in (1000, 1)] == [True, False]
    make_host(redis_server.url).limiter("daily", "1000/day").reset("key")
    wait_until(lambda: all(limiter.allow("key") for _ in range(10)))


def test_redis_is_up_only_once_it_has_answered(redis_server, make_worker):
    guard = make_worker(redis_server.url)
    assert health(guard) == UNKNOWN
    connect(guard)
    assert health(guard) == UP
    redis_server.stop()
    wait_until(lambda: health(guard) == DOWN)
    redis_server.start()
    wait_until(lambda: health(guard) == UP)


@pytest.mark.parametrize("how", ["dies", "closes"])
def test_connection_state_ends_with_the_worker_that_reported_it(
    redis_server, make_worker, workers, how
):
    onlooker = make_worker(redis_server.url)
    if how == "dies":
        leave = workers.hold(lambda: connected_worker(redis_server.url)).kill
    else:
        leave = connected_worker(redis_server.url).close
    assert health(onlooker) == UP
    leave()
    wait_until(lambda: health(onlooker) == UNKNOWN)


def test_outage_outlasts_the_worker_that_reported_it(redis_server, make_worker, workers):
    guard = make_worker(redis_server.url)
    reporter = workers.hold(lambda: connected_worker(redis_server.url))
    redis_server.stop()
    wait_until(lambda: health(guard) == DOWN)
    assert guard.limiter("ten", "10/day").allow()
    wait_until(lambda: guard._parts.store.disconnected)
    reporter.kill()
    wait_until(lambda: state(guard)["outages"] == 2)
    assert health(guard) == DOWN
