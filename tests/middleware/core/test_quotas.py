"""Quotas, bans, blocks, semaphores and ``guard.buckets``, on the views of each framework."""

import re
from datetime import UTC, datetime

import pytest

from pyguard import ConfigError, Rule
from pyguard.testing import FakeClock
from tests.middleware.core import sites

name, site = sites.name, sites.site

ADDRESS = "203.0.113.7"
ONE = {"headers": {"User": "ann", "X-Key": "ann"}, "peer": ADDRESS}
OTHER = {"headers": {"User": "bob", "X-Key": "bob"}, "peer": "203.0.113.8"}
each_key = pytest.mark.parametrize(
    ("key", "given"),
    [
        ("user", "ann"),
        ("ip", ADDRESS),
        ("header:X-Key", "ann"),
        ("param:id", 7),
        ("param:id", "007"),
        (["user", "param:id", "ip"], ("ann", "007", ADDRESS)),
    ],
    ids=str,
)


def statuses(get, count, target="/limited/7", **request):
    return [get(target, **request).status for _ in range(count)]


def test_calendar_quota_comes_back_whole_at_midnight_in_its_zone(make_guard, site):
    clock = FakeClock(start=datetime(2028, 2, 29, 22, tzinfo=UTC))
    get = site(make_guard(clock=clock), "2/month", window="calendar", timezone="Europe/Berlin")
    assert statuses(get, 3) == [200, 200, 429]
    clock.advance(3599)
    assert get("/limited/7").headers["Retry-After"] == "1"
    clock.advance(1)
    assert statuses(get, 3) == [200, 200, 429]


@each_key
def test_named_key_has_its_own_rate(make_guard, site, key, given):
    get = site(make_guard(), "1/day", key=key, per_key={given: "2/day"})
    assert statuses(get, 3, **ONE) == [200, 200, 429]
    assert statuses(get, 2, "/limited/8", **OTHER) == [200, 429]


def test_ban_follows_the_refusals_and_ends_in_time_or_by_a_reset(make_guard, site, name, clock):
    guard = make_guard()
    get = site(guard, "1/minute", key="user", ban="1h", ban_after=2)
    for lift in (lambda: clock.advance(3000), lambda: guard.buckets(name).reset("ann")):
        assert statuses(get, 2, **ONE) == [200, 429]
        clock.advance(60)
        assert statuses(get, 2, **ONE) == [200, 429]
        clock.advance(600)
        assert get("/limited/7", **ONE).headers["Retry-After"] == "3000"
        assert statuses(get, 1, **OTHER) == [200]
        lift()
    assert statuses(get, 1, **ONE) == [200]


@pytest.mark.parametrize("style", ["ietf", "legacy"])
def test_hidden_limit_tells_only_when_to_retry(make_guard, site, name, style):
    get = site(make_guard(headers=style), "1/day", headers=False, ban="2d", ban_after=2)
    served, *refused = [get("/limited/7") for _ in range(4)]
    assert not [each for each, _ in served.headers if "ratelimit" in each.lower()]
    for answer, seconds in zip(refused[::2], (86400, 172800), strict=True):
        assert {each.lower(): its for each, its in answer.headers} == {
            "content-type": "application/problem+json",
            "content-length": str(len(answer.body)),
            "cache-control": "no-store",
            "retry-after": str(seconds),
        }
        assert answer.json == {
            "type": "about:blank",
            "title": "Too Many Requests",
            "status": 429,
            "detail": "This request is over a rate limit.",
            "retry_after": seconds,
        }


def test_hidden_limit_leaves_the_headers_of_a_rule(make_guard, site, name):
    get = site(make_guard(Rule("shown", rate="9/day")), "1/day", headers=False)
    for answer in [get("/limited/7") for _ in range(2)]:
        assert re.fullmatch(r'"shown";[^,]*r=8;[^,]*', answer.headers["RateLimit"])
        assert name not in str(answer.headers)


@each_key
def test_buckets_are_the_limits_own_from_the_moment_of_decoration(
    make_guard, site, name, key, given
):
    guard, found = make_guard(), []
    get = site(guard, "5/day", key=key, decorated=lambda: found.append(guard.buckets(name)))
    assert [get(each, **ONE).status for each in ("/limited/7", "/limited/007")] == [200, 200]
    assert found[0].peek(given).remaining == 3
    found[0].charge(given, 3)
    assert [get("/limited/7", **ONE).status, get("/limited/8", **OTHER).status] == [429, 200]


def test_view_reads_the_buckets_of_another_that_has_had_no_request(make_guard, site, name):
    guard = make_guard()

    def usage():
        return guard.buckets(name).peek("ann", rate="5/month").remaining

    get = site(guard, lambda _: "5/month", usage, key="user", window="calendar")
    assert [get(each, **ONE).json for each in ("/inside", "/limited/7")] == [[5], [4]]


def test_buckets_follow_a_rate_that_is_published_before_any_request(make_guard, site, name):
    guard = make_guard()
    get = site(guard, "5/day")
    buckets = guard.buckets(name)
    guard.publish(f'[[rules]]\nname = "{name}"\nrate = "1/day"')
    assert buckets.peek(ADDRESS).remaining == 1
    assert statuses(get, 2, "/inside") + statuses(get, 2) == [200, 200, 200, 429]


@each_key
def test_buckets_are_found_through_the_manifest(make_guard, site, name, monkeypatch, key, given):
    state = {"name": "shared", "clock": None}
    get = site(make_guard(**state), "1/day", key=key, per_key={given: "5/day"})
    get("/limited/7", **ONE)
    monkeypatch.setattr("pyguard._rules.buckets.unbound_views", [])  # as if it imported no view
    buckets = make_guard(**state).buckets(name)
    assert buckets.peek(given).remaining == 4
    buckets.charge(given, 4)
    assert get("/limited/7", **ONE).status == 429


def test_buckets_of_another_name_are_an_error(make_guard, site):
    site(guard := make_guard(), "5/day")
    with pytest.raises(ConfigError, match="there is no rule or view limit"):
        guard.buckets("nothing-of-the-kind")


def test_blocked_address_spends_nothing_and_reaches_no_view(make_guard, site):
    guard, calls = make_guard(), []
    get = site(guard, "1/day", lambda: calls.append(1))
    guard.block("203.0.113.0/24")
    assert [get(each, **ONE).status for each in ("/limited/7", "/inside", "/none")] == [403] * 3
    assert not calls
    guard.unblock("203.0.113.0/24")
    assert statuses(get, 2, **ONE) == [200, 429]


@pytest.mark.parametrize("site", sites.WITH_EXEMPT_VIEWS, indirect=True)
def test_blocked_address_reaches_an_exempt_view(make_guard, site):
    get = site(guard := make_guard(), "1/day")
    guard.block(ADDRESS)
    assert [get(each, **ONE).status for each in ("/exempt", "/inside") * 2] == [200, 403] * 2


@pytest.mark.parametrize("target", ["/inside", "/limited/7"])
def test_full_semaphore_in_a_view_is_a_503(make_guard, site, caplog, target):
    guard = make_guard()
    engine = guard.semaphore("engine", 1)

    def work():
        with engine.slot():
            return "done"

    get = site(guard, "9/day", work)
    with engine.slot():
        refused = get(target)
    assert (refused.status, refused.json["detail"]) == (503, "The service is busy.")
    assert "Retry-After" in refused.headers
    assert get(target).json == ["done"]
    assert not [record for record in caplog.records if record.exc_info]
