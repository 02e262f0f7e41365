"""The equivalents that docs/migrating.md gives, against pybreaker itself."""

from contextlib import suppress

import pybreaker
from hypothesis import given
from hypothesis import strategies as st

from pyguard import BreakerOpen, Guard
from pyguard.testing import FakeClock

steps = st.sampled_from(["fail", "fail", "fail", "succeed", "close", "wait"])


def was_called(breaker, fails):
    calls = []

    def work():
        calls.append(None)
        if fails:
            raise OSError

    with suppress(OSError, BreakerOpen, pybreaker.CircuitBreakerError):
        breaker(work)()
    return bool(calls)


@given(st.integers(1, 6), st.integers(1, 3), st.lists(steps, min_size=30, max_size=80))
def test_same_calls_get_through(fail_max, successes, script):
    clock = FakeClock()
    theirs = pybreaker.CircuitBreaker(fail_max, reset_timeout=3600, success_threshold=successes)
    with Guard("test", clock=clock, max_keys=1) as guard:
        ours = guard.breaker("b", consecutive_failures=fail_max, recovery=3600, successes=successes)
        for step in script:
            if step == "close":
                theirs.close()
                ours.reset()
            elif step == "wait":
                clock.advance(3600)
                if theirs.current_state == "open":
                    theirs.half_open()
            else:
                assert was_called(ours, step == "fail") == was_called(theirs, step == "fail")
            assert ours.state == theirs.current_state.replace("-", "_")


def test_share_of_failures_does_not_open_it(make_guard):
    breaker = make_guard().breaker("b", consecutive_failures=5)
    assert all(was_called(breaker, number % 5 > 0) for number in range(200))
