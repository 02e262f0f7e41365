import copy
import json
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from pyguard import BreakerOpen, ConfigError, Guard, Rule
from pyguard.testing import FakeClock


def trip(guard):
    with guard.breaker("b", min_calls=1, concurrency=1).permit() as permit:
        permit.fail()


def assert_refuses_nothing(guard):
    assert not guard.enabled
    for limiter in guard.limiter("l", "1/day"), guard.limiter("none", "0/day"):
        limiter.refund()
        limiter.reset()
        assert all(call() for call in [limiter.allow, limiter.check, limiter.peek] * 2)
        assert limiter.acquire(wait=3600)
    trip(guard)
    with guard.breaker("b").permit(), guard.breaker("b").permit():
        assert guard.stats()["breakers"]["b"]["state"] == "closed"


def test_disabled_guard_refuses_nothing_and_leaves_no_file(state_dir):
    with Guard("off", enabled=False) as guard:
        assert_refuses_nothing(guard)
    assert not state_dir.exists()


@pytest.mark.parametrize("options", [{}, {"clock": None}])
def test_closed_guard_refuses_nothing(make_guard, options):
    with make_guard(**options) as guard:
        assert guard.enabled
        guard.limiter("l", "1/day").allow()
        with guard.breaker("in flight", slow=9, concurrency=1).permit():
            trip(guard)
            guard.close()
    assert_refuses_nothing(guard)


def test_closing_one_guard_leaves_the_state_to_others(make_guard):
    first, second = make_guard(clock=None), make_guard(clock=None)
    assert first.limiter("l", "1/day").allow()
    first.close()
    first.close()
    first.limiter("l", "1/day").reset()
    assert not second.limiter("l", "1/day").allow()
    second.close()
    assert not make_guard(clock=None).limiter("l", "1/day").allow()


def test_host_is_a_name_and_a_state_dir(make_guard, tmp_path):
    def allow(name, place):
        return make_guard(name=name, state_dir=tmp_path / place).limiter("l", "1/day").allow()

    assert [allow(*host) for host in ("ax", "ax", "bx", "ay")] == [True, False, True, True]


def test_guards_on_a_fake_clock_start_fresh(make_guard, state_dir):
    assert all(make_guard().limiter("l", "1/day").allow() for _ in range(2))
    assert not state_dir.exists()


def test_guard_starts_no_thread_and_closes_its_files():
    before = threading.active_count(), len(os.listdir("/dev/fd"))
    with Guard("test", [Rule("r", rate="1/s")], max_keys=10) as guard:
        trip(guard)
        assert threading.active_count() <= before[0]
    assert len(os.listdir("/dev/fd")) <= before[1]


def test_stats_are_plain_data_by_kind_and_name(make_guard):
    guard = make_guard(Rule("b", rate="1/s"))
    for _ in range(5):
        guard.limiter("b", "2/day").allow("client")
    guard.limiter("b", "2/day").peek("client")
    trip(guard)
    with pytest.raises(BreakerOpen):
        trip(guard)
    stats = guard.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert stats["rules"] == {"b": {"served": 0, "refused": 0, "shadow": 0}}
    assert stats["limiters"] == {"b": {"served": 2, "refused": 3}}
    counts = {"served": 1, "refused": 1, "failed": 1, "state": "open"}
    assert stats["breakers"]["b"].items() >= counts.items()
    assert stats["keys"] == {"max_keys": 1000, "in_use": 1, "evictions": 0}


def test_names_are_not_for_telling_clients_apart(make_guard):
    guard = make_guard()
    assert all(guard.limiter(f"user {number}", "1/day").allow() for number in range(1000))
    with pytest.raises(ConfigError, match='breaker "more": a guard has at most 1,000'):
        guard.breaker("more")
    assert not guard.limiter("user 0", "1/day").allow()


def test_copy_of_settings_holds_the_same_guard(make_guard):
    guard = make_guard(Rule("r", rate="1/s"))
    assert copy.deepcopy([guard, *guard.rules]) == [guard, Rule("r", rate="1/s")]


@pytest.mark.parametrize(
    "held", ["guard", "guard.limiter('l', '1/s')", "guard.breaker('b', slow=1).permit()"]
)
def test_guard_and_its_clock_survive_being_collected_in_a_cycle(held):
    program = f"""
import gc, pyguard.testing
guard = pyguard.Guard("test", clock=pyguard.testing.FakeClock())
cycle = [{held}]
cycle.append(cycle)
del cycle, guard
gc.collect()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_fake_clock_takes_any_duration_and_never_goes_back():
    clock = FakeClock()
    with Guard("test", clock=clock) as guard:
        limiter = guard.limiter("l", "1/minute")
        limiter.allow()
        for step in 1, 0.5, "250ms", timedelta(seconds=2):
            clock.advance(step)
        with pytest.raises(ValueError, match="not negative"):
            clock.advance(-1)
        assert limiter.peek().retry_after == 56.25


def test_fake_clock_loses_no_step_of_another_thread(make_guard, clock):
    class Interrupted(float):
        def as_integer_ratio(self):
            clock.advance(10)  # as another thread may, while this step is parsed
            return super().as_integer_ratio()

    limiter = make_guard().limiter("l", "1/minute")
    limiter.allow()
    clock.advance(Interrupted(1))
    assert limiter.peek().retry_after == 49
