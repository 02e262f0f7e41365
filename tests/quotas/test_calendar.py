"""window="calendar" on one host, and wherever a fleet must give the same answers."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pyguard import ConfigError, Guard, RateLimited, Rule
from pyguard.config.calendars import UNITS, window_at
from pyguard.testing import FakeClock
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

HOUR, DAY = 3600, 86400
BERLIN = ZoneInfo("Europe/Berlin")


def quota(guard, rate, **settings):
    return guard.limiter("quota", rate, window="calendar", **settings)


def test_month_admits_its_count_and_resets_on_the_first(anywhere):
    clock = FakeClock(start=datetime(2027, 1, 1, tzinfo=UTC))
    monthly, admitted = quota(anywhere(clock=clock), "1000/month"), 0
    for _ in range(31):
        admitted += sum(monthly.allow("ann", 10) for _ in range(9)) * 10
        last = monthly.peek("ann")
        clock.advance(DAY)
    assert (admitted, last.remaining, last.retry_after, last.reset_after) == (1000, 0, DAY, DAY)
    assert monthly.check("ann", 1000).reset_after == 28 * DAY


@pytest.mark.parametrize(
    ("unit", "zone", "start", "seconds"),
    [
        ("second", None, "2027-03-10 12:00:00.25", 0.75),
        ("minute", None, "2027-03-10 12:00:45", 15),
        ("hour", "Asia/Kathmandu", "2027-03-10 12:00+00:00", 15 * 60),
        ("hour", "Europe/Berlin", "2027-10-31 02:30+02:00", 30 * 60),  # 02:00 comes twice
        ("day", "Europe/Berlin", "2027-03-28 00:00+01:00", 23 * HOUR),
        ("day", "Europe/Berlin", "2027-10-31 00:00+02:00", 25 * HOUR),
        ("day", "America/Santiago", "2027-09-04 23:00-04:00", HOUR),  # it has no midnight
        ("day", "America/Havana", "2027-11-07 00:30-04:00", 24.5 * HOUR),  # it has two
        ("week", None, "2027-01-03 23:00", HOUR),  # a Sunday
        ("week", "America/New_York", "2027-03-08 00:00-05:00", 7 * DAY - HOUR),
        ("month", None, "2028-02-01", 29 * DAY),
        ("month", None, "2100-02-01", 28 * DAY),
        ("month", "Pacific/Auckland", "2027-12-31 10:00+00:00", HOUR),
        ("year", None, "2028-01-01", 366 * DAY),
    ],
)
def test_window_ends_where_the_calendar_says(make_guard, unit, zone, start, seconds):
    clock = FakeClock(start=datetime.fromisoformat(start))
    limiter = quota(make_guard(clock=clock), f"2/{unit}", timezone=zone)
    assert limiter.allow(cost=2)
    assert limiter.check().retry_after == seconds
    clock.advance(seconds - 0.001)
    assert not limiter.allow()
    clock.advance(0.001)
    assert limiter.allow(cost=2)


ZONES = (
    "UTC Europe/Berlin America/Santiago America/Havana Asia/Kathmandu Pacific/Chatham Asia/Beirut"
)


@given(
    st.sampled_from([*UNITS]), st.sampled_from(ZONES.split()), st.integers(16 * 10**8, 4 * 10**9)
)
@example(DAY * 10**9, "Pacific/Apia", 1325239199)  # the next day was skipped
def test_windows_follow_each_other_with_no_gap_or_overlap(period, name, second):
    zone = ZoneInfo(name)
    start, end, number = window = window_at(period, zone, second)
    assert start <= second < end
    assert window_at(period, zone, start) == window_at(period, zone, end - 1) == window
    assert window_at(period, zone, end)[0] == end
    assert window_at(period, zone, end)[2] > number


def test_clock_set_back_over_midnight_is_in_the_new_day():
    second = int(datetime.fromisoformat("2010-11-06 23:30-03:30").timestamp())
    start, end, _ = window_at(DAY * 10**9, ZoneInfo("America/St_Johns"), second)
    assert start <= second < end


STEPS = st.tuples(
    st.sampled_from(["check", "check", "charge", "refund", "reset"]),
    st.sampled_from([5, 8]),
    st.sampled_from([0, 0.0001, 0.5, 1, 3, 9]),
    st.sampled_from([0, 0, 1, 25, 60]),
)


def test_it_is_a_counter_for_each_window(anywhere, clock):
    guard, keys = anywhere(), iter(range(10**6))

    @given(st.lists(STEPS, min_size=5, max_size=12))
    def run(steps):
        key, used, now = next(keys), 0, 0
        for action, count, cost, idle in steps:
            limiter, parts = quota(guard, f"{count}/minute"), round(cost * 10_000)
            if action == "check":
                fits = not cost or used + parts <= count * 10_000
                assert limiter.allow(key, cost) == fits
                used += parts * fits
            elif action == "reset":
                used = limiter.reset(key) or 0
            else:
                getattr(limiter, action)(key, cost)
                used = used + parts if action == "charge" else max(used - parts, 0)
            assert limiter.peek(key).remaining == max(count * 10_000 - used, 0) // 10_000
            clock.advance(idle)
            used, now = used * ((now + idle) // 60 == now // 60), now + idle
        clock.advance(60 - now % 60)

    run()


def test_largest_count_is_exact(anywhere):
    limiter = quota(anywhere(), f"{10**14}/year")
    assert limiter.check(cost=10**14 - 2).remaining == 2
    assert [limiter.allow(cost=0.5) for _ in range(5)] == [True] * 4 + [False]


def test_several_windows_are_charged_together(anywhere, clock):
    limiter = quota(anywhere(), "2/minute; 3/day")
    assert [limiter.allow() for _ in range(4)] == [True, True, False, False]
    clock.advance(60)
    assert [limiter.allow(), limiter.check().retry_after] == [True, DAY - 60]


def test_quota_outlives_a_restart_and_a_resize(make_guard, tmp_path):
    def restart(day, **options):
        clock = FakeClock(start=datetime(2027, 1, 1))
        clock.advance((day - 1) * DAY)
        return make_guard(clock=clock, state_dir=tmp_path, **options)

    for day, max_keys, left in (3, 1000, 6), (20, 1000, 2), (31, 5000, 2), (32, 5000, 6):
        with restart(day, max_keys=max_keys) as guard:
            assert quota(guard, "10/month").check("ann", 4).remaining == left


def test_new_time_zone_keeps_what_was_used_of_the_same_month(make_guard):
    guard = make_guard(clock=FakeClock(start=datetime(2027, 1, 15)))
    quota(guard, "10/month").allow(cost=4)
    assert quota(guard, "10/month", timezone=BERLIN).peek().remaining == 6


def test_real_clock_gives_the_real_year(make_guard):
    limiter = quota(make_guard(clock=None), "1/year")
    before, left, after = datetime.now(UTC), limiter.peek().reset_after, datetime.now(UTC)
    ends = {datetime(now.year + 1, 1, 1, tzinfo=UTC) for now in (before, after)}
    slack = timedelta(milliseconds=1)
    assert any(before - slack <= end - timedelta(seconds=left) <= after + slack for end in ends)


def test_racing_workers_admit_exactly_the_count(make_guard, workers):
    limiter = quota(make_guard(), "5000/day")
    assert sum(workers.race(4, lambda _: sum(limiter.allow() for _ in range(3000)))) == 5000


def test_rule_tells_the_client_when_the_window_ends(serve):
    clock = FakeClock(start=datetime(2027, 1, 31, 22, tzinfo=BERLIN))
    rule = Rule("plan", rate="2/month", window="calendar", timezone="Europe/Berlin")
    client = serve(rule, clock=clock)
    assert client.get().headers["RateLimit"].startswith('"plan";a=1;w=7200')
    assert client.get().headers["RateLimit"].startswith('"plan";a=0;w=7200')
    refused = client.get()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "7200")
    clock.advance(7200)
    assert client.statuses(3) == [200, 200, 429]


def test_request_that_another_rule_refuses_uses_none_of_the_quota(anywhere):
    plan = Rule("plan", rate="9/day", window="calendar")
    client = WSGIClient(anywhere(plan, Rule("slot", concurrency=1), Rule("two", rate="2/day")))
    held = client.start().admitted()
    assert client.statuses(3) == [503] * 3
    held.finish()
    wait_until(lambda: client.guard.buckets("two").peek("203.0.113.1").remaining == 1)
    assert client.statuses(3) == [200, 429, 429]
    assert client.guard.buckets("plan").peek("203.0.113.1").remaining == 7


def test_refund_goes_to_the_window_that_was_charged(serve, clock):
    rule = Rule("plan", rate="1/day", window="calendar", charge_when=lambda status: status == 200)
    client = serve(rule)
    yesterday = client.start().admitted()
    clock.advance(DAY)
    assert client.get().status == 200
    yesterday.finish(500)
    assert client.get().status == 429


def test_plan_that_changes_keeps_the_tokens_used(anywhere):
    rule = Rule("plan", rate=lambda request: request.path[1:] + "/month", window="calendar")
    client = WSGIClient(anywhere(rule))
    assert client.statuses(3, "/2") == [200, 200, 429]
    assert client.statuses(4, "/5") == [200, 200, 200, 429]
    assert client.statuses(1, "/2") == [429]


def test_request_waits_for_the_next_window(anywhere, clock):
    client = WSGIClient(anywhere(Rule("plan", rate="1/hour", window="calendar", wait="10m")))
    assert client.statuses(2) == [200, 429]
    clock.advance(HOUR - 600)
    call = client.start()
    wait_until(lambda: client.guard.stats()["slots"]["rules"]["plan"]["waiting"])
    wait_until(lambda: clock.advance(10) or call.raw is not None)
    assert call.finish().status == 200
    assert client.guard.stats()["rules"]["plan"] == {"served": 2, "refused": 1, "shadow": 0}


def test_acquire_waits_for_the_next_window_and_no_longer(anywhere, clock):
    limiter = quota(anywhere(), "1/hour")
    limiter.acquire()
    with pytest.raises(RateLimited) as caught:
        limiter.acquire(wait="59m")
    assert caught.value.retry_after == HOUR

    async def race():
        tasks = [asyncio.create_task(limiter.acquire_async(wait="1h")) for _ in "ab"]
        await asyncio.sleep(0)
        clock.advance(HOUR)
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert sorted(type(each).__name__ for each in asyncio.run(race())) == [
        "Decision",
        "RateLimited",
    ]


def test_wait_ends_though_a_fake_clock_never_moves(make_guard):
    limiter = quota(
        make_guard(clock=FakeClock(datetime(2027, 1, 1, 0, 0, 59, 990_000))), "1/minute"
    )
    limiter.acquire()
    with pytest.raises(RateLimited):
        limiter.acquire(wait="30ms")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"timezone": "Europe/Berlim"}, 'unknown time zone; did you mean "Europe/Berlin"'),
        ({"timezone": "../../etc/passwd"}, "unknown time zone"),
        ({"timezone": "localtime"}, "unknown time zone"),
        ({"timezone": "Europe"}, "unknown time zone"),
        ({"timezone": ""}, "unknown time zone"),
        ({"timezone": 1}, "must be a name"),
        ({"rate": "5 per 7 hours"}, '"5 per 7 hours": a calendar window is one second, minute,'),
        ({"rate": "5/30 days"}, "a calendar window is one"),
        ({"rate": "5/2 months"}, "a calendar window is one"),
        ({"burst": 2}, "burst 2: a calendar window has only its count"),
        ({"window": "calender"}, 'did you mean "calendar"'),
        ({"window": "rolling", "timezone": "UTC"}, 'needs window="calendar"'),
    ],
)
def test_bad_setting_is_named(make_guard, settings, message):
    settings = {"rate": "5/day", "window": "calendar"} | settings
    for make in Rule, make_guard().limiter:
        with pytest.raises(ConfigError, match=message):
            make("plan", **settings)


def test_file_as_people_type_it(tmp_path):
    (path := tmp_path / "pyguard.toml").write_text(
        'name = "api"\n[[rules]]\nname = "plan"\nrate = "1 per Day"\n'
        'Window = " Calendar"\ntimezone = "america/new york "\nheaders = false\n'
    )
    with Guard.from_file(path, clock=FakeClock()) as guard:
        assert guard.buckets("plan").peek("203.0.113.1").reset_after == 5 * HOUR


def test_window_can_be_published_and_withdrawn(make_guard, clock):
    guard = make_guard(Rule("plan", rate="9/day", burst=2))
    limiter = guard.limiter("quota", "9/day", window="calendar", timezone="Asia/Tokyo")
    guard.publish(
        '[[rules]]\nname = "plan"\nwindow = "calendar"\ntimezone = "Europe/Berlin"\n'
        '[[rules]]\nname = "quota"\nwindow = "rolling"\n'
    )
    assert guard.buckets("plan").check("::1", 9).reset_after == 23 * HOUR
    assert limiter.check(cost=9).reset_after == DAY
    guard.publish(None)
    assert guard.buckets("plan").peek("::1").remaining == 2
    assert limiter.peek().reset_after == 15 * HOUR
