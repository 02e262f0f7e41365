"""What the last release stored in the state file, taken over after its workers and beside them."""

import pytest

from pyguard import BreakerOpen, Overloaded, Rule
from tests.support.clients import PEER, WSGIClient
from tests.support.released import ReleasedWorker

START = f"""
from pyguard.middleware import WSGIMiddleware

def app(environ, start_response):
    start_response("200 OK", [])
    return []

def get(path="/"):
    found = []
    environ = {{"REQUEST_METHOD": "GET", "PATH_INFO": path, "REMOTE_ADDR": {PEER!r}}}
    list(WSGIMiddleware(app, guard)(environ, lambda status, *_: found.append(int(status[:3]))))
    return found[0]

rules = [Rule("plan", path="/plan/*", rate=lambda request: request.path[6:] + "/day")]
guard = Guard("test", rules, max_keys=1000)
"""
PLAN = Rule("plan", path="/plan/*", rate=lambda request: request.path[6:] + "/day")


@pytest.fixture
def old(released):
    released.run(START)
    return released


@pytest.fixture
def start(make_guard):
    return lambda **options: make_guard(PLAN, clock=None, **options)


def take_turns(*takers):
    total = 0
    while (admitted := sum(take() for take in takers)) and total < 1000:
        total += admitted
    return total


@pytest.mark.parametrize(
    ("is_running", "max_keys"),
    [(True, 1000), (False, 1000), (False, 5000)],
    ids=["beside", "after", "resized"],
)
def test_quotas_rules_and_overrides_are_taken_over(old, start, is_running, max_keys):
    old.run("""
        assert guard.limiter("sms", "7/month").allow("ann", cost=4)
        assert [get("/plan/10") for _ in range(3)] == [200] * 3
        guard.publish('[[rules]]\\nname = "login"\\npath = "/login"\\nrate = "2/day"')
        assert get("/login") == 200
        guard.breaker("engine").force("open")
        guard.breaker("billing").force("open", duration="1h")
    """)
    if not is_running:
        old.kill()
    guard = start(max_keys=max_keys)
    client = WSGIClient(guard)
    assert guard.limiter("sms", "7/month").peek("ann").remaining == 3
    assert client.statuses(8, "/plan/10") == [200] * 7 + [429]
    assert client.statuses(2, "/login") == [200, 429]
    assert client.statuses(3, "/") == [200] * 3
    assert [guard.breaker(name).state for name in ("engine", "billing")] == ["open", "open"]
    assert guard.stats()["rules"]["plan"]["served"] == 10


def test_quota_that_was_taken_over_keeps_its_tokens_from_then_on(old, start):
    assert old.eval('[get("/plan/10") for _ in range(9)]') == [200] * 9
    old.kill()
    client = WSGIClient(start())
    assert client.get("/plan/3", peer="192.0.2.1").status == 200  # so that 10 is not the first plan
    assert client.statuses(2, "/plan/10") == [200, 429]
    assert client.statuses(21, "/plan/30") == [200] * 20 + [429]


@pytest.mark.parametrize("first", [0, 1], ids=["old-first", "new-first"])
@pytest.mark.parametrize("rate", ["300/day", "301/day", "40/hour; 300/day"])
def test_both_releases_spend_one_bucket(old, start, rate, first):
    takers = [
        lambda: old.eval(f"guard.limiter('l', {rate!r}).allow()"),
        start().limiter("l", rate).allow,
    ]
    assert take_turns(takers[first], takers[1 - first]) == int(rate.partition("/")[0])


@pytest.mark.parametrize("first", [0, 1], ids=["old-first", "new-first"])
def test_both_releases_spend_one_bucket_under_each_of_many_plans(old, start, first):
    client = WSGIClient(start())
    for count in range(1, 60):
        assert client.get(f"/plan/{count}", peer=f"192.0.2.{count}").status == 200
    takers = [
        lambda: old.eval("get('/plan/300')") == 200,
        lambda: client.get("/plan/300").status == 200,
    ]
    assert take_turns(takers[first], takers[1 - first]) == 300


@pytest.mark.parametrize("bursts", [(None, 2), (2, None)])
def test_releases_with_different_bursts_do_not_refill_each_other(old, start, bursts):
    takers = [
        lambda: old.eval(f"guard.limiter('l', '100/day', {bursts[0]}).allow()"),
        start().limiter("l", "100/day", bursts[1]).allow,
    ]
    assert take_turns(*takers) == 100


@pytest.mark.parametrize("is_old_large", [False, True])
def test_bursts_that_take_weeks_to_fill_do_not_refill_each_other(old, start, is_old_large):
    guard, bursts = start(), (100, 2) if is_old_large else (2, 100)
    takers = [
        lambda: old.eval(f"guard.limiter('l', '100/month', {bursts[0]}).allow()"),
        guard.limiter("l", "100/month", bursts[1]).allow,
    ]
    assert 50 <= take_turns(*takers) <= 100


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("tight", [("10/month", None), ("100/month", 2)])
def test_two_settings_do_not_refill_each_other_beside_the_release(old, start, tight, first):
    assert old.eval('get("/plan/1")') == 200
    guard = start()
    takers = [guard.limiter("l", "100/month").allow, guard.limiter("l", *tight).allow]
    assert take_turns(takers[first], takers[1 - first]) <= 100


@pytest.mark.parametrize("is_running", [True, False], ids=["beside", "after"])
@pytest.mark.parametrize(("other", "count"), [(9999, 10), (9999, 100000), (10, 9999)])
def test_bucket_is_not_taken_for_that_of_another_plan(old, start, other, count, is_running):
    """9999 does not divide a day, so its entries use every value of their ticks."""
    assert old.eval(f"guard.limiter('l', '{count}/day').allow(cost={count // 2})")
    if not is_running:
        old.kill()
    guard = start()
    assert guard.limiter("l", f"{other}/day").allow("another key")
    limiter = guard.limiter("l", f"{count}/day")
    admitted = sum(limiter.allow() for _ in range(count))
    assert admitted == pytest.approx(count - count // 2, rel=0.002)


def test_release_can_be_rolled_back(start):
    guard = start()
    assert guard.limiter("sms", "7/month").allow("ann", cost=4)
    assert WSGIClient(guard).get("/plan/10", peer="192.0.2.1").status == 200
    assert WSGIClient(guard).statuses(50, "/plan/100") == [200] * 50
    guard.close()
    with ReleasedWorker() as old:
        old.run(START)
        assert old.eval('guard.limiter("sms", "7/month").peek("ann").remaining') == 3
        # It reads a rule's second plan as a slightly different burst, and never as a larger one.
        assert 49 <= take_turns(lambda: old.eval('get("/plan/100")') == 200) <= 50


def test_both_releases_share_slots_breakers_and_new_orders(old, start):
    guard = start()
    engine = guard.breaker("engine", concurrency=2, min_calls=2)
    old.run('engine = guard.breaker("engine", concurrency=2, min_calls=2); held = engine.permit()')
    with engine.permit() as permit:
        with pytest.raises(Overloaded):
            engine.permit()
        old.run("import pytest\nwith pytest.raises(Overloaded): engine.permit()")
        permit.fail()
    old.run("with held: held.fail()")
    with pytest.raises(BreakerOpen):
        engine.permit()
    engine.force("closed")
    assert old.eval("str(engine.state)") == "closed"


def test_windows_and_bans_outlast_the_released_workers_keys(old, start):
    guard = start()
    quota = guard.limiter("quota", "9/year", window="calendar")
    guard.publish(
        '[[rules]]\nname = "login"\npath = "/login"\nrate = "1/hour"\nban = "1d"\n'
        'window = "calendar"\nheaders = false\nper_key = { "192.0.2.1" = "unlimited" }'
    )
    assert all(quota.allow(key, 4) for key in range(100))
    assert not guard.buckets("login").allow(PEER, 2)
    old.run("assert all(guard.limiter('other', '1/day').allow(key) for key in range(500))")
    assert old.eval('[get("/login"), get("/login")]') == [200, 429]  # as a rolling rule
    assert {quota.peek(key).remaining for key in range(100)} == {5}
    assert guard.buckets("login").peek(PEER).retry_after > 80_000
