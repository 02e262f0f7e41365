"""Whatever a script seems to reply, each request gets an answer, and the guard recovers."""

from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Rule
from pyguard._control.redis.store import _LIVE, _REPORTS, _VOTES, RedisControlStore
from pyguard._redis import probe, semaphores
from pyguard._redis.client import FAILURES
from pyguard._redis.settings import parse_deployment
from pyguard._redis.topology import topology_of
from pyguard._redis.wire import BUCKET, HOSTS
from tests.control.fleet.hosts import RedisFleet, control_of
from tests.redis.hosts import link_of, state
from tests.redis.junk.strategies import OTHER_DOUBLES, OTHER_REPLIES, OTHER_WORDS, Instead, few
from tests.semaphore.holding import is_free
from tests.support.clients import WSGIClient
from tests.support.redis import HOST
from tests.support.waiting import wait_until

LIMITS = {
    "slow": {"rate": "1000000/year"},
    "leased": {"rate": "1000000/second"},
    "two": {"rate": "1000000/hour; 9000000/day"},
    "inexact": {"rate": "1000000/hour", "exact": False},
    "calendar": {"rate": "1000000/month", "window": "calendar"},
    "ban": {"rate": "1000000/hour", "ban": "1h"},
    "refunded": {"rate": "1000000/hour", "charge_when": lambda status: False},
}
LIES = OTHER_WORDS | OTHER_REPLIES


@pytest.fixture
def guard(make_guard, impostor, caplog):
    rules = [Rule(name, path=f"/{name}", **settings) for name, settings in LIMITS.items()]
    guard = make_guard(*rules, redis=impostor.url, redis_timeout=20)
    yield guard
    events = [getattr(line, "pyguard_event", None) for line in caplog.get_records("call")]
    assert "callable.raised" not in events  # as a background thread's error is logged


def tell(impostor, script, lie, meanwhile=lambda: None):
    """Return once the lie has been told. ``meanwhile`` is called until then."""
    (lies := impostor.lies_to(script)).append(lie)
    wait_until(lambda: (meanwhile(), not lies)[1])


def is_connected(guard):
    return link_of(guard).is_connected and not state(guard)["in_outage"]


def assert_buckets_survive(guard, impostor, redis_server, clock, name, lie, method):
    client, buckets = WSGIClient(guard), guard.buckets(name)

    def use():
        clock.advance(3)  # past any lease, and any cached refusal
        getattr(buckets, method)("203.0.113.1")
        status = client.get(f"/{name}").status
        assert status in (200, 429)
        return status

    def has_recovered():
        redis_server.client.flushall()  # a false refusal may have earned a true ban
        return is_connected(guard) and use() == 200 and is_connected(guard)

    tell(impostor, BUCKET, lie, use)
    wait_until(has_recovered)


METHODS = st.sampled_from(["check", "peek", "charge", "refund"])


@few
@given(name=st.sampled_from([*LIMITS]), lie=OTHER_DOUBLES | OTHER_REPLIES, method=METHODS)
def test_buckets(guard, impostor, redis_server, clock, name, lie, method):
    assert_buckets_survive(guard, impostor, redis_server, clock, name, lie, method)


@few
@given(
    error=st.sampled_from(["MOVED", "ASK"]),
    slot=st.sampled_from([0, 16383, 16384, -1, ""]),
    host=st.sampled_from([HOST, "", "a..b"]),  # the last is refused before any look-up
    port=st.sampled_from(["port", "spare_port"]),
)
def test_redirects(guard, impostor, redis_server, clock, error, slot, host, port):
    lie = Instead(f"-{error} {slot} {host}:{getattr(redis_server, port)}")
    impostor.answers[b"CLUSTER"] = [[0, 16383, [HOST.encode(), impostor.port]]]
    assert_buckets_survive(guard, impostor, redis_server, clock, "slow", lie, "check")


@few
@given(lie=LIES)
def test_semaphores(guard, impostor, lie):
    engine = guard.semaphore("engine", 1)
    tell(impostor, semaphores._SCRIPT, lie, lambda: is_free(engine))
    wait_until(lambda: is_connected(guard) and is_free(engine))
    with engine.slot(wait=20):
        assert not is_free(engine)


@few
@given(lie=LIES)
def test_count_of_hosts(guard, impostor, lie):
    limiter, engine = guard.limiter("share", "9/day", on_outage="share"), guard.semaphore("one", 1)
    limiter.peek()
    upkeep = guard._parts.store._own_session().upkeep

    def beat():
        upkeep._beat_at = -60  # so that one is due
        upkeep._beat()
        limiter.check()
        is_free(engine)

    tell(impostor, HOSTS, lie, beat)
    wait_until(lambda: (beat(), is_connected(guard) and state(guard)["hosts"] == 1)[1])


@few
@given(script=st.sampled_from([_LIVE, _VOTES]), lie=LIES)
def test_live_config_and_votes(guard, impostor, redis_server, script, lie):
    fleet = RedisFleet(None, None).use(impostor.url, redis_server.client)

    def force(state):
        fleet.write("overrides/engine", b'{"format": 1, "state": "%b"}' % state.encode())
        redis_server.client.delete(fleet.votes)  # so that both replies are whole ones
        return guard.breaker("engine").state == state

    wait_until(lambda: force("open"))
    tell(impostor, script, lie, lambda: force("open"))
    wait_until(lambda: force("closed") and control_of(guard).hosts == 1)


@few
@given(lies=st.lists(LIES | st.just(lambda truth: truth), min_size=3, max_size=3))
def test_reports(impostor, lies):
    """The sync loop and the command catch any error of their store's."""
    with closing(RedisControlStore(parse_deployment(impostor.url), b"", 1)) as store:
        impostor.lies_to(_REPORTS).extend(lies)
        with suppress(ValueError, *FAILURES):
            store.send_report(b"old", 60)
            store.reports()
        impostor.lies_to(_REPORTS).clear()
        wait_until(
            lambda: (
                store.send_report(b"new", 60)
                and [report.data for report in store.reports().values()] == [b"new"]
            )
        )


@few
@given(place=st.integers(0, 33), lie=OTHER_DOUBLES | OTHER_REPLIES)
def test_probe(impostor, place, lie):
    def connect():
        topology = topology_of(parse_deployment(impostor.url), 20)
        wire, takes_many_keys = probe.connect(topology, None, b"", 20)
        wire.socket.close()
        return takes_many_keys

    impostor.lies_to(BUCKET).extend([lambda truth: truth] * place + [lie])
    with suppress(*FAILURES):
        connect()
    assert connect()
