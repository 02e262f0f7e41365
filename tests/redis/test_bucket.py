"""bucket.lua on a real Redis, with a simulated clock, beside the compiled bucket."""

import math
import struct

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.simulation.fleet import SECOND, TimedScript, make_host, start_take
from pyguard import ConfigError, Guard
from pyguard.testing import FakeClock
from tests.support.redis import RedisServer

LEASE = 4
DAY = 86400 * SECOND


@pytest.fixture(scope="module")
def client():
    with RedisServer() as server:
        yield server.client


class Twins:
    """The same bucket in Redis and in host memory."""

    def __init__(self, client):
        self.now = 0
        self._clock = FakeClock()
        self._guard = Guard("twins", clock=self._clock, max_keys=64)
        self._script = TimedScript(client)

    def advance(self, microseconds):
        self.now += microseconds
        self._clock._memory[0] += microseconds * 1000

    def compiled(self, rate, burst=None):
        try:
            return self._guard.limiter("limit", rate, burst)
        except ConfigError:
            assume(False)

    def scripted(self, rate, burst=None):
        """A new host each time, which has nothing cached and so calls the script."""
        return make_host(self._clock, rate, burst, self._answer)

    def _answer(self, store, script_call):
        if script_call.operation != LEASE:
            [reply] = self._script.run([(self.now, script_call)])
            assert store.answer(script_call, 0, script_call.size, reply)


def facts(decision):
    return decision.allowed, decision.remaining, decision.retry_after, decision.reset_after


def reserve(limiter, cost, max_delay):
    reservation = start_take(limiter, cost, max_delay * 1000)
    reservation.wait_for_redis()
    return reservation


def magnitudes(digits):
    return st.integers(0, digits).flatmap(lambda n: st.integers(max(1, 10**n // 10), 10**n))


periods = st.sampled_from(["second", "minute", "7 seconds", "hour", "day", "month", "3650 days"])
shares = st.sampled_from([0.001, 0.1, 1 / 3, 0.5, 1]) | st.floats(1e-9, 1)
steps = st.tuples(
    st.sampled_from(["take", "take", "take", "cancel", "refund", "peek"]),
    st.just(1) | shares.map(lambda share: (share,)),  # a token, or a share of the bucket
    st.just(0) | magnitudes(11),  # max_delay
    st.just(0) | magnitudes(13),  # idle time after it
)


@settings(max_examples=150)
@given(
    magnitudes(14), periods, st.none() | magnitudes(12), st.lists(steps, min_size=4, max_size=16)
)
def test_script_agrees_with_the_compiled_bucket(client, count, period, burst, steps):
    twins, rate = Twins(client), f"{count} per {period}"
    compiled = twins.compiled(rate, burst)
    for action, size, max_delay, idle in steps:
        cost = 1 if size == 1 else size[0] * (burst or count)
        pair = compiled, twins.scripted(rate, burst)
        if action == "refund":
            for limiter in pair:
                limiter.refund(cost=cost)
        elif action != "peek":
            ours, theirs = (reserve(limiter, cost, max_delay) for limiter in pair)
            assert (facts(theirs.decision), theirs.due) == (facts(ours.decision), ours.due)
            if action == "cancel":
                ours.cancel()
                theirs.cancel()
        assert facts(twins.scripted(rate, burst).peek(cost=cost)) == facts(compiled.peek(cost=cost))
        twins.advance(idle)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(magnitudes(5), magnitudes(5)), min_size=2, max_size=3),
    periods,
    st.lists(st.tuples(st.integers(0, 5), steps), min_size=4, max_size=16),
)
def test_script_keeps_the_tokens_used_as_the_compiled_bucket_does(client, numbers, period, steps):
    twins = Twins(client)
    for which, (action, size, max_delay, idle) in steps:
        count, burst = numbers[which % len(numbers)]
        cost = 1 if size == 1 else size[0] * burst * 0.987  # off the edge, where they round apart
        pair = [side(f"{count} per {period}", burst) for side in (twins.compiled, twins.scripted)]
        if action == "refund":
            for limiter in pair:
                limiter.refund(cost=cost)
        ours, theirs = (limiter.peek(cost=cost) for limiter in pair)
        assert theirs.reset_after == pytest.approx(ours.reset_after, rel=1e-4, abs=1e-5)
        assert theirs.retry_after == pytest.approx(ours.retry_after, rel=1e-4, abs=1e-5)
        if action == "take" and theirs.allowed == ours.allowed:
            ours, theirs = (reserve(limiter, cost, max_delay).decision for limiter in pair)
            assert theirs.allowed == ours.allowed
        twins.advance(idle)


def test_waiter_who_leaves_does_not_give_away_the_turn_of_one_behind(client):
    twins = Twins(client)
    for side in (twins.compiled, twins.scripted):
        queue = [reserve(side("1/second"), 1, DAY) for _ in range(3)]
        queue[1].cancel()
        assert reserve(side("1/second"), 1, DAY).due == queue[2].due + 10**9


@pytest.mark.parametrize("step", [1, SECOND, 365 * DAY])
def test_clock_that_steps_back_neither_refills_nor_locks_out(client, step):
    twins = Twins(client)
    assert twins.scripted("10/minute").allow(cost=10)
    twins.now -= step
    assert twins.scripted("10/minute").check().retry_after == 6
    twins.advance(6 * SECOND)
    assert [twins.scripted("10/minute").allow() for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"OK",
        struct.pack("<3d", 1, 2, 3),
        struct.pack("<5d", 1, 2, 3, 0, 4),
        struct.pack("<4d", 1, -2, 3, 0),
        struct.pack("<4d", 1, math.nan, 3, 0),
        struct.pack("<4d", 1, 2, 3, 1e19),
    ],
)
def test_reply_that_is_not_the_scripts_is_rejected(clock, reply):
    limiter = make_host(clock, "1/day", None, print)
    script_call = start_take(limiter, 1, 0).script_call
    assert not limiter._store.answer(script_call, 0, 1, reply)
    assert script_call.awaited


@pytest.fixture
def limiter(client, make_guard):
    """On Redis's own clock, with a bucket there."""
    client.flushall()
    url = f"redis://127.0.0.1:{client.get_connection_kwargs()['port']}"
    guard = make_guard(redis=url, redis_timeout=20, clock=None)
    limiter = guard.limiter("limit", "10/day")
    assert limiter.allow()
    yield limiter
    assert guard.stats()["redis"]["outages"] == 0


def the_key(client):
    (key,) = client.keys("*:limiter:*")
    return key


@pytest.mark.parametrize(
    "command",
    [
        *[
            ("SET", value)
            for value in [b"", b"\xff\0", "7", "1 2 3 0", "1 -2 3 4", "nan inf 1 1", "9 " * 10**5]
        ],
        ("SET", " ".join(["9" * 400] * 4)),
        ("LPUSH", "x"),
        ("HSET", "x", "y"),
    ],
    ids=lambda command: repr(command)[:30],
)
def test_junk_is_replaced_by_a_full_bucket(client, limiter, command):
    key = the_key(client)
    client.delete(key)
    client.execute_command(command[0], key, *command[1:])
    assert limiter.peek().remaining == 10
    assert [limiter.allow() for _ in range(11)] == [True] * 10 + [False]
    assert 0 < client.ttl(key) <= 86401


@pytest.mark.parametrize(
    "debt", ["9" * 18 + " 0 86400000000000", "9" * 18 + " 50000000 " + "9" * 19]
)
def test_impossible_debt_counts_as_an_empty_bucket(client, limiter, debt):
    key = the_key(client)
    client.set(key, f"{'9' * 19} {debt}")
    assert limiter.check().retry_after == pytest.approx(8640, abs=60)
    assert 0 < client.ttl(key) <= 86401


@pytest.mark.parametrize("cost", [1, 10], ids=["served", "refused"])
def test_key_without_a_ttl_gets_one(client, limiter, cost):
    client.persist(the_key(client))
    assert limiter.allow(cost=cost) == (cost == 1)
    assert client.ttl(the_key(client)) > 0


def test_key_lasts_until_its_bucket_is_full(client, limiter):
    assert limiter.allow(cost=4)
    assert client.ttl(the_key(client)) == pytest.approx(43200, abs=60)
    limiter.reset()
    assert client.keys("*:limiter:*") == []
