"""Names, pauses and the budget, with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Guard
from pyguard._native.breaker.budget import Budget
from pyguard.clients.retries import parse_retry_after, pause_before_retry
from pyguard.clients.settings import ClientSettings
from pyguard.clients.upstreams import upstream_name
from pyguard.testing import FakeClock


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("HTTPS://ann:p@ss@Engine.Test./a?b#c", "https://engine.test:443"),
        ("http://engine.test:80", "http://engine.test:80"),
        ("http://[2001:DB8::1]:8080/", "http://[2001:db8::1]:8080"),
        ("http://ann:hunter2/x@engine.test", None),
        ("http://[", None),
        ("/relative", None),
    ],
)
def test_upstream_is_a_scheme_a_host_and_a_port(url, name):
    assert upstream_name(url) == name


def test_long_hosts_get_names_of_their_own(guard):
    names = {upstream_name(f"http://{'é.' * 120}{end}") for end in "ab"}
    assert len({guard.breaker(name) for name in names}) == 2


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (" 7 ", 7),
        ("0.5", 0.5),
        ("9" * 5000, float("inf")),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu Jan  1 00:02:00 1970", 20),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0),
        ("Thu, 01 Jan 99999999999999999999 00:00:00 GMT", None),
        *[(junk, None) for junk in (None, "", "-1", "nan", "\u0667", "soon")],
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert parse_retry_after(header, now=100) == seconds


@pytest.mark.parametrize(
    ("attempts", "asked", "pauses"),
    [(1, None, [0, 1]), (2, None, [0, 2]), (4, None, [0, 3]), (1, 3, [3, 4]), (5, 0, [None] * 2)],
)
def test_pause_doubles_and_is_jittered(attempts, asked, pauses):
    settings = ClientSettings({}, None, retries=4, backoff=1, max_pause=3)
    assert [pause_before_retry(settings, attempts, asked, jitter) for jitter in (0, 1)] == pauses


def drain(budget):
    return sum(budget.take_retry() for _ in range(100))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12), st.integers(0, 5))))
def test_upstream_that_always_fails_earns_no_more_however_slow_the_calls(steps):
    clock = FakeClock()
    with Guard("test", clock=clock, max_keys=1) as guard:
        budget, calls, retries = Budget(guard.breaker("b")._record), 0, 0
        for pause, more, wanted in steps:
            clock.advance(pause)
            for _ in range(more):
                budget.note_call()
            calls += more
            retries += sum(budget.take_retry() for _ in range(wanted))
            assert retries <= calls / 5 + 3


@pytest.mark.parametrize(("age", "retries"), [(0, 23), (19, 23), (20, 3)])
def test_only_recent_calls_earn_retries(guard, clock, age, retries):
    budget = Budget(guard.breaker("b")._record)
    for _ in range(100):
        budget.note_call()
    clock.advance(age)
    assert drain(budget) == retries


def test_reserve_comes_back_with_a_success_in_a_later_window(guard, clock):
    budget = Budget(guard.breaker("b")._record)
    assert drain(budget) == 3
    budget.note_success()
    assert drain(budget) == 0
    clock.advance(10)
    assert drain(budget) == 0
    budget.note_success()
    assert drain(budget) == 3
    guard.reset()
    assert drain(budget) == 3
