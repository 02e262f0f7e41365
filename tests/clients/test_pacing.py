"""``rate=``: calls are spaced out, and a 429 holds them back."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pyguard import BreakerOpen, RateLimited
from pyguard.clients.httpx import AsyncGuardedTransport, GuardedTransport
from pyguard.clients.pacing import Pacer
from pyguard.clients.time_limits import TimeLimit
from pyguard.clients.waits import BLOCKING, ON_LOOP, Waits, run_blocking
from tests.clients.conftest import Requests, counts
from tests.support.waiting import wait_until, wait_until_async

URL = "http://engine.test:80"
HOUR = 3600


def refusal(client, url, **options):
    with pytest.raises(RateLimited) as caught:
        client.send(url, **options)
    assert isinstance(caught.value, client.Error)
    assert caught.value.name == url
    return caught.value


def test_each_upstream_gets_evenly_spaced_calls(make_client, make_upstream, clock):
    upstream, other, client = make_upstream(200), make_upstream(200), make_client(rate="4/hour")
    client.send(upstream.url)
    client.send(other.url)
    assert refusal(client, upstream.url).retry_after == pytest.approx(1.06 * HOUR / 4)
    clock.advance(1.06 * HOUR / 4)
    client.send(upstream.url)
    assert len(upstream.seen) == 2


def test_call_waits_for_its_turn_and_holds_no_slot(make_client, make_upstream, guard, clock):
    upstream, client = make_upstream(200), make_client(rate="1/hour", timeout="1d", concurrency=1)
    client.send(upstream.url)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.send, upstream.url)
        wait_until(lambda: guard.stats()["limiters"]["outbound:1/3600s"]["served"] == 2)
        with guard.breaker(upstream.url).permit():
            assert len(upstream.seen) == 1
        clock.advance(2 * HOUR)
        assert call.result().status_code == 200


def test_wait_leaves_a_quarter_of_the_time(make_client, make_upstream, within):
    upstream, client = make_upstream(200), make_client(rate="1/hour", timeout="1d")
    client.send(upstream.url)
    within(1.4 * HOUR, refusal, client, upstream.url)
    refusal(make_client(rate="1/hour", timeout=1.4 * HOUR), upstream.url)


def test_retries_are_paced(make_client, make_upstream, guard):
    upstream = make_upstream(502)
    assert make_client(rate="1/hour").send(upstream.url).status_code == 502
    assert len(upstream.seen) == 1
    make_client(rate="100/second").send(upstream.url)
    assert (len(upstream.seen), guard.stats()["limiters"]["outbound:100/1s"]["served"]) == (4, 3)


def test_open_breaker_refuses_before_any_wait(make_client, make_upstream, guard):
    upstream, client = make_upstream(500), make_client(rate="1/hour", timeout="1d", min_calls=1)
    client.send(upstream.url)
    with pytest.raises(BreakerOpen):
        client.send(upstream.url)
    assert counts(guard, upstream)["refused"] == 1


@pytest.mark.parametrize(("asked", "held"), [("600", 600), ("9" * 400, HOUR)], ids=["600", "huge"])
def test_429_holds_back_every_paced_call(make_client, make_upstream, clock, asked, held):
    upstream = make_upstream((429, {"Retry-After": asked}), 200)
    first, second = (make_client(rate="100/second", max_pause="1h") for _ in "ab")
    assert first.send(upstream.url).status_code == 429
    assert refusal(second, upstream.url).retry_after == pytest.approx(held)
    assert make_client().send(upstream.url).status_code == 200
    clock.advance(held)
    assert second.send(upstream.url).status_code == 200


def test_short_pause_is_waited_out(make_client, make_upstream):
    upstream = make_upstream((429, {"Retry-After": "0.1"}), 200)
    client, start = make_client(rate="100/second"), time.monotonic()
    assert [client.send(upstream.url).status_code for _ in "ab"] == [429, 200]
    assert time.monotonic() - start >= 0.1


@pytest.mark.parametrize("asked", [[5, 5, 5], [2, 5, 3], [5, 2, 3], [2, 3, 5]])
def test_pauses_that_race_do_not_add_up(guard, asked):
    class TakingTurns(Waits):
        async def method(self, *args):
            await asyncio.sleep(0)
            return await super().method(*args)

    async def race():
        await asyncio.gather(*(pacer.hold_back(TakingTurns(), URL, each) for each in asked))
        return await pacer._pause_left(ON_LOOP, URL)

    pacer = Pacer(guard, guard.limiter("partner", "1/second"))
    assert asked[0] <= round(asyncio.run(race()), 3) <= 5
    for later in (5, 4):
        run_blocking(pacer.hold_back(BLOCKING, URL, later))
    assert run_blocking(pacer._pause_left(BLOCKING, URL)) == pytest.approx(5)


def test_pause_holds_back_a_call_that_was_waiting_already(guard, clock):
    async def main():
        async def answer(request):
            await has_queued.wait()
            return httpx.Response(429, headers={"Retry-After": str(24 * HOUR)})

        has_queued, inner = asyncio.Event(), httpx.MockTransport(answer)
        settings = {"rate": "1/hour", "timeout": "2h", "max_pause": "1d"}
        transport = AsyncGuardedTransport(guard, inner, **settings)
        async with httpx.AsyncClient(transport=transport) as client:
            first, second = (asyncio.create_task(client.get(URL)) for _ in "ab")
            await wait_until_async(
                lambda: guard.stats()["limiters"]["outbound:1/3600s"]["served"] == 2
            )
            has_queued.set()
            await first
            clock.advance(2 * HOUR)
            with pytest.raises(RateLimited, match="asked for a pause"):
                await second

    asyncio.run(main())


def test_call_that_does_not_wait_asks_for_the_pause_once(guard):
    class Noting(Waits):
        async def method(self, owner, name, *args, **kwargs):
            asked.append(name)
            return await super().method(owner, name, *args, **kwargs)

    asked = []
    run_blocking(Pacer(guard, (4, 1)).take_turn(Noting(), URL, TimeLimit(None)))
    assert asked == ["peek", "acquire"]


def test_cancelled_turn_lets_no_two_calls_go_together(guard):
    async def main():
        inner = httpx.MockTransport(lambda _: httpx.Response(200))
        transport = AsyncGuardedTransport(guard, inner, rate="1/hour", timeout="1d")
        async with httpx.AsyncClient(transport=transport) as client:
            await client.get(URL)
            calls = [asyncio.create_task(client.get(URL)) for _ in "ab"]
            await wait_until_async(
                lambda: guard.stats()["limiters"]["outbound:1/3600s"]["served"] == 3
            )
            calls[0].cancel()
            await asyncio.wait(calls[:1])
            with pytest.raises(RateLimited) as caught:
                await client.get(URL, timeout=60)
            assert caught.value.retry_after == pytest.approx(3 * 1.06 * HOUR)
            calls[1].cancel()

    asyncio.run(main())


def test_own_limiter_is_used_as_it_is(make_client, make_upstream, guard):
    upstream, partner = make_upstream(200), guard.limiter("partner", "2/hour")
    client = make_client(rate=partner)
    assert [client.send(upstream.url).status_code for _ in "ab"] == [200, 200]
    assert refusal(client, upstream.url).retry_after == partner.peek(upstream.url).retry_after


def test_any_number_of_upstreams_uses_two_names(guard):
    inner = httpx.MockTransport(lambda _: httpx.Response(200))
    with httpx.Client(transport=GuardedTransport(guard, inner, rate=(4, 1))) as client:
        for number in range(20):
            client.get(f"http://ann:hunter2@host{number}.test/hunter2")
    assert set(guard.stats()["limiters"]) == {"outbound:4/1s", "outbound:pauses"}


def test_fleet_shares_the_rate_and_the_pause(make_guard, make_upstream, redis_server, tmp_path):
    options = {"redis": redis_server.url, "redis_timeout": "10s", "clock": None}
    guards = [make_guard(state_dir=tmp_path / host, **options) for host in "ab"]
    first, second = (Requests(guard, rate="1/hour", max_pause="1d") for guard in guards)
    upstream, refusing = make_upstream(200), make_upstream((429, {"Retry-After": str(9 * HOUR)}))
    for each in (upstream, refusing):
        first.send(each.url)
    assert HOUR < refusal(second, upstream.url).retry_after <= 1.06 * HOUR
    assert 8 * HOUR < refusal(second, refusing.url).retry_after <= 9 * HOUR


def test_paced_session_can_be_pickled(make_guard, make_upstream):
    upstream, client = make_upstream(200), Requests(make_guard(clock=None), rate="1/hour")
    client.send(upstream.url)
    client.session = pickle.loads(pickle.dumps(client.session))
    refusal(client, upstream.url)
