"""What callers see is the same on one host and through Redis.

Redis keeps real time, so these rates are too slow to refill during a test.
"""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyguard import RateLimited, Rule
from tests.support.clients import ASGIClient, WSGIClient
from tests.support.redis import RedisServer
from tests.support.running import in_loop
from tests.support.waiting import wait_until, wait_until_async


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["host", "redis"])
def join(request, server, make_guard, tmp_path):
    """Each call gives another worker of one host, or another host of one fleet."""
    server.client.flushall()
    numbers, guards = itertools.count(), []

    def make(*rules, **options):
        if request.param == "redis":
            place = tmp_path / f"host{next(numbers)}"
            options |= {"redis": server.url, "redis_timeout": 20, "state_dir": place}
        guards.append(make_guard(*rules, clock=None, **options))
        return guards[-1]

    yield make
    if request.param == "redis":
        assert not any(guard.stats()["redis"]["outages"] for guard in guards)


@pytest.fixture(params=[WSGIClient, ASGIClient], ids=["wsgi", "asgi"])
def serve(request, join):
    clients = []

    def make(*rules, **options):
        clients.append(request.param(join(*rules, **options)))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Calls a limiter's ``check`` or ``acquire``, or its async twin."""
    if request.param == "sync":
        return lambda limiter, method, **given: getattr(limiter, method)(**given)
    return lambda limiter, method, **given: asyncio.run(
        getattr(limiter, f"{method}_async")(**given)
    )


def test_rate_of_zero_serves_nothing(serve):
    response = serve(Rule("closed", rate="0/hour", wait=1)).get()
    assert response.status == 429
    assert "Retry-After" not in response.headers


def test_limiter_of_zero_stays_empty(join, call):
    limiter = join().limiter("closed", "0/hour")
    limiter.reset()
    assert not limiter.peek()
    assert call(limiter, "check").retry_after is None


def test_three_hosts_serve_exactly_the_limit(serve):
    clients = [serve(Rule("daily", rate="20/day")) for _ in range(3)]
    with ThreadPoolExecutor(9) as pool:
        statuses = list(pool.map(lambda client: client.get().status, clients * 75))
    assert (statuses.count(200), statuses.count(429)) == (20, 205)


def test_decisions(join, call):
    first, second = (join().limiter("sms", "4/day") for _ in range(2))
    assert call(first, "check", cost=2.5).remaining == 1
    refusal = call(second, "check", cost=2)
    assert (refusal.allowed, refusal.remaining) == (False, 1)
    assert (refusal.retry_after, refusal.reset_after) == pytest.approx((10800, 54000), abs=60)
    assert call(second, "check", cost=1.5)
    assert call(first, "check", cost=0)
    assert call(first, "check", cost=5).retry_after is None
    assert call(first, "check", key="another").remaining == 3


def test_peek_refund_and_reset(join):
    first, second = (join().limiter("sms", "4/hour; 9/day") for _ in range(2))
    assert first.allow(cost=4)
    assert not first.allow()
    assert not second.peek()
    first.refund(cost=2)
    assert [second.peek().remaining for _ in range(2)] == [2, 2]
    assert [first.allow() for _ in range(3)] == [True, True, False]
    first.reset()
    assert second.peek().reset_after == 0
    first.refund(cost=3)
    assert [first.allow() for _ in range(5)] == [True] * 4 + [False]


def test_refused_request_spends_no_token_of_other_rules(serve):
    rules = Rule("wide", rate="5/day"), Rule("narrow", path="/narrow", rate="1/day")
    first, second = serve(*rules), serve(*rules)
    assert first.statuses(4, "/narrow") + second.statuses(4, "/narrow") == [200] + [429] * 7
    assert second.statuses(5) == [200] * 4 + [429]


def test_refused_request_spends_no_leased_token(serve):
    rules = Rule("fast", rate="8640000/day", burst=10**6, cost=5), Rule("slow", rate="200/day")
    client = serve(*rules)
    assert client.statuses(1200).count(200) == 200
    assert remaining(client.get(), "fast") >= 10**6 - 200 * 5 - 2000  # a lease may have expired


def remaining(response, name):
    (item,) = (each for each in response.headers["RateLimit"].split(",") if f'"{name}"' in each)
    return int(item.split("r=")[1].split(";")[0])


def test_request_without_a_slot_spends_no_token(serve):
    client = serve(Rule("scan", rate="3/day", concurrency=1))
    running = client.start().admitted()
    assert client.statuses(10) == [503] * 10
    running.finish()
    assert client.statuses(3) == [200, 200, 429]


def test_request_at_an_open_breaker_spends_no_token(serve):
    breaker = {"min_calls": 2, "recovery": 3600}
    client = serve(Rule("all", rate="5/day"), Rule("engine", path="/engine", breaker=breaker))
    assert client.statuses(10, "/engine", outcome=500) == [500] * 2 + [503] * 8
    assert client.statuses(4) == [200] * 3 + [429]


@pytest.mark.parametrize("answered", [False, True])
@in_loop
async def test_cancelled_waiter_spends_no_token(join, answered):
    limiter, other = (join().limiter("sms", "1/hour; 5/day") for _ in range(2))
    assert limiter.allow()
    waiter = asyncio.create_task(limiter.acquire_async(wait="2h"))
    await asyncio.sleep(0)
    if answered:
        await wait_until_async(lambda: other.peek().retry_after > 3600)
    waiter.cancel()
    await asyncio.wait([waiter])
    limiter.peek()  # its answer comes after the waiter's
    await wait_until_async(lambda: other.peek().retry_after <= 3600)
    assert other.peek().reset_after == pytest.approx(86400 / 5, abs=60)


def test_charge_when_counts_only_failures(serve):
    rule = Rule("login", rate="2/day", charge_when=lambda status: status == 401)
    client, other = serve(rule), serve(rule)
    assert client.statuses(10) == [200] * 10
    assert client.get(outcome=401).status == 401
    assert client.statuses(50) == [200] * 50  # each takes the last token, and gives it back
    assert client.statuses(2, outcome=401) == [401, 429]
    assert other.get().status == 429


def test_request_waits_for_its_token(serve):
    rule = Rule("paced", rate="10/second", burst=1, wait=20)
    clients, began = [serve(rule), serve(rule)], time.monotonic()
    assert [client.get().status for client in clients * 2] == [200] * 4
    assert time.monotonic() - began >= 0.299


def test_acquire_waits_or_raises(join, call):
    paced, began = join().limiter("paced", "10/second", burst=1), time.monotonic()
    assert all(call(paced, "acquire", wait=20) for _ in range(3))
    assert time.monotonic() - began >= 0.199
    daily = join().limiter("daily", "1/day")
    assert call(daily, "acquire")
    with pytest.raises(RateLimited) as refusal:
        call(daily, "acquire", wait=20)
    assert refusal.value.retry_after == pytest.approx(86400, abs=60)


def test_shadow_rule_counts_and_never_refuses(serve):
    client = serve(Rule("trial", rate="2/day", shadow=True), Rule("real", rate="5/day"))
    assert client.statuses(6) == [200] * 5 + [429]
    assert client.guard.stats()["rules"]["trial"] == {"served": 2, "refused": 0, "shadow": 3}


def test_headers_show_what_all_hosts_have_spent(serve):
    first, second = (serve(Rule("daily", rate="3/day")) for _ in range(2))
    responses = [client.get() for client in (first, second, first, second, second)]
    assert [remaining(response, "daily") for response in responses] == [2, 1, 0, 0, 0]
    assert responses[0].headers["RateLimit-Policy"] == '"daily";q=3;w=86400'
    for refusal in responses[3:]:
        assert int(refusal.headers["Retry-After"]) == pytest.approx(28800, abs=60)


def test_reset_reaches_a_host_that_was_refusing(join):
    first, second = (join().limiter("sms", "1/day") for _ in range(2))
    assert [first.allow() for _ in range(3)] == [True, False, False]
    second.reset()
    wait_until(first.allow)
