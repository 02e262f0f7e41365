import asyncio
import contextlib
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyguard import BreakerOpen, BreakerState, ConfigError, Overloaded, RateLimited, Rule
from pyguard.config.breaker import BreakerSettings


@pytest.fixture
def guard(make_guard):
    return make_guard()


def play(breaker, results, clock=None, gap=0):
    """One call for each character: "x" fails and "." succeeds."""
    for result in results:
        with breaker.permit() as permit:
            if result == "x":
                permit.fail()
        if gap:
            clock.advance(gap)
    return breaker.state


@pytest.fixture
def half_open(guard, clock):
    def make(**settings):
        breaker = guard.breaker("b", min_calls=1, **settings)
        assert play(breaker, "x") == "open"
        clock.advance(5)
        return breaker

    return make


@pytest.mark.parametrize(
    ("results", "gap", "state"),
    [
        ("x" * 19, 0, "closed"),
        ("x" * 20, 0, "open"),
        (".x" * 50, 0, "closed"),
        (".x" * 50 + "x", 0, "open"),
        ("." * 1000 + "x" * 100, 0, "closed"),
        (".xx" * 6 + ".x", 4, "open"),
        (".x" * 50, 30, "closed"),
        (".xx" * 20, 60, "closed"),
        ("x" * 40, 601, "closed"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_default_threshold(guard, clock, results, gap, state):
    assert play(guard.breaker("b"), results, clock, gap) == state


@pytest.mark.parametrize("gap", [30, 600])
def test_slow_time_outs_open_it(guard, clock, gap):
    breaker = guard.breaker("b")
    assert play(breaker, "x" * 19, clock, gap) == "closed"
    assert play(breaker, "x") == "open"


@pytest.mark.parametrize(
    ("results", "gap", "state"),
    [
        (".xx" * 66, 1, "closed"),
        (".xx" * 67, 1, "open"),
        (".x" * 200, 1, "closed"),
        ("." * 1000 + ".xx" * 100, 1, "open"),
        (".xx" * 100, 4, "closed"),
    ],
    ids=lambda value: str(value)[-6:],
)
def test_low_traffic_is_judged_under_a_large_min_calls(guard, clock, results, gap, state):
    breaker = guard.breaker("b", min_calls=200, recovery="1h")
    with contextlib.suppress(BreakerOpen):
        play(breaker, results, clock, gap)
    assert breaker.state == state


def test_failures_in_a_row_outweigh_a_busy_past_once_they_last_a_second(guard, clock):
    breaker = guard.breaker("b")
    play(breaker, "." * 1000 + "x" * 20)
    clock.advance(0.999)
    assert play(breaker, "x") == "closed"
    clock.advance(0.001)
    assert play(breaker, "x") == "open"


def test_successes_leave_the_window(guard, clock):
    breaker = guard.breaker("b")
    play(breaker, "." * 1000)
    clock.advance(10)
    assert play(breaker, "." * 9 + "x" * 11) == "open"


def test_opens_probes_and_closes_with_a_clean_record(guard, clock, caplog):
    changes = []
    breaker = guard.breaker("b", on_change=lambda *change: changes.append(change))
    play(breaker, "x" * 20)
    clock.advance(2)
    with pytest.raises(BreakerOpen) as refusal:
        breaker.permit()
    assert (refusal.value.name, refusal.value.retry_after, refusal.value.status) == ("b", 3, 503)
    clock.advance(3)
    assert play(breaker, ".x") is BreakerState.OPEN
    clock.advance(5)
    assert play(breaker, ".") is BreakerState.HALF_OPEN
    assert play(breaker, "." + "x" * 19) is BreakerState.CLOSED
    states = ["closed", "open", "half_open", "open", "half_open", "closed"]
    assert changes == [("b", *states[step : step + 2]) for step in range(5)]
    assert [line.message for line in caplog.records if line.levelno >= logging.WARNING] == [
        'breaker "b" is open: 20 of the last 20 calls failed'
    ]


def test_listener_may_raise_or_use_the_breaker(guard, clock, caplog):
    seen = []

    def listener(name, old, new):
        seen.append(guard.breaker(name).state)
        raise RuntimeError

    breaker = guard.breaker("b", min_calls=1, on_change=listener)
    play(breaker, "x")
    clock.advance(5)
    assert play(breaker, "..") == "closed"
    assert seen == ["open", "half_open", "closed"]
    assert "on_change raised RuntimeError" in caplog.text


def test_guarded_calls_overlap(guard):
    meet = guard.breaker("b")(threading.Barrier(10).wait)
    with ThreadPoolExecutor(10) as pool:
        assert sorted(pool.map(meet, [20] * 10)) == list(range(10))


def test_exactly_probes_get_through_among_many_callers(half_open):
    breaker, barrier = half_open(probes=3), threading.Barrier(50)

    def call(_):
        barrier.wait()
        with contextlib.suppress(BreakerOpen):
            return breaker.permit()

    with ThreadPoolExecutor(50) as pool:
        assert sum(permit is not None for permit in list(pool.map(call, range(50)))) == 3


@pytest.mark.parametrize(
    "error", [KeyError, RateLimited, BreakerOpen, asyncio.CancelledError, KeyboardInterrupt]
)
def test_some_errors_count_as_neither_and_return_the_probe(half_open, guard, clock, error):
    play(guard.breaker("b"), ".")
    clock.advance(601)
    breaker = half_open(probes=1, successes=1, concurrency=1, ignore=LookupError)
    for _ in range(3):
        with pytest.raises(error), breaker.permit():
            raise error
    assert breaker.state == "half_open"
    assert play(breaker, ".") == "closed"
    with pytest.raises(error), breaker.permit():
        raise error
    assert breaker.state == "closed"


def test_refusal_that_a_library_has_wrapped_is_no_failure(guard):
    inner, outer = guard.breaker("inner"), guard.breaker("outer", min_calls=1)
    inner.force("open")

    @outer
    def call_sdk():
        try:
            inner.permit()
        except BreakerOpen as refusal:
            raise RuntimeError("connection error") from refusal

    with pytest.raises(RuntimeError):
        call_sdk()
    assert outer.state == "closed"


def test_reset_closes_it_afresh_for_every_worker(make_guard, state_dir):
    changes, (guard, other) = [], (make_guard(state_dir=state_dir) for _ in range(2))
    breaker = guard.breaker("b", on_change=lambda _, *change: changes.append(change))
    with breaker.permit() as straggler:
        play(breaker, "x" * 20)
        breaker.reset()
        straggler.fail()
    assert play(other.breaker("b"), "x" * 19) == "closed"
    breaker.reset()
    assert (play(breaker, "x" * 19), play(breaker, "x")) == ("closed", "open")
    assert changes == [("closed", "open"), ("open", "closed"), ("closed", "open")]


def test_reset_leaves_an_override_in_force(guard):
    breaker = guard.breaker("b")
    breaker.force("open")
    breaker.reset()
    assert breaker.state == "open"


def test_fail_counts_though_the_error_is_ignored(guard):
    breaker = guard.breaker("b", min_calls=1, ignore=[KeyError])
    with contextlib.suppress(KeyError), breaker.permit() as permit:
        permit.fail()
        raise KeyError
    assert breaker.state == "open"


def test_dropped_permit_returns_its_probe(half_open):
    breaker = half_open(probes=1)
    cycle = [breaker.permit()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert play(breaker, "..") == "closed"


def test_probe_that_finds_no_slot_is_returned(guard, clock):
    breaker = guard.breaker("b", min_calls=1, concurrency=2, probes=2)
    with breaker.permit():
        play(breaker, "x")
        clock.advance(5)
        with breaker.permit():
            for _ in range(3):
                with pytest.raises(Overloaded):
                    breaker.permit()
    assert play(breaker, ".") == "closed"


@pytest.mark.parametrize(("slow", "deadline"), [(None, 30), (2, 2), (60, 60)])
def test_hung_probe_fails_and_holds_up_no_later_one(half_open, clock, slow, deadline):
    breaker = half_open(probes=1, slow=slow)
    with breaker.permit():
        clock.advance(deadline - 0.001)
        assert breaker.state == "half_open"
        clock.advance(0.001)
        assert breaker.state == "open"
        clock.advance(5)
        assert play(breaker, "..") == "closed"
    assert breaker.state == "closed"


@pytest.mark.parametrize(("took", "state"), [(1.999, "closed"), (2, "open")])
def test_slow_call_fails_but_keeps_its_result(guard, clock, took, state):
    breaker = guard.breaker("b", min_calls=1, slow=2)
    assert breaker(lambda: clock.advance(took) or "answer")() == "answer"
    assert breaker.state == state


def test_hung_calls_open_it_and_count_once(guard, clock):
    breaker = guard.breaker("b", slow=2)
    with contextlib.ExitStack() as hung:
        for _ in range(20):
            hung.enter_context(breaker.permit())
        clock.advance(2)
        with pytest.raises(BreakerOpen):
            breaker.permit()
    assert guard.stats()["breakers"]["b"]["failed"] == 20


@pytest.mark.parametrize("fails", [True, False])
def test_result_counts_only_in_the_state_that_admitted_it(guard, clock, fails):
    breaker = guard.breaker("b", min_calls=1, successes=1)
    with breaker.permit() as straggler:
        play(breaker, "x")
        clock.advance(5)
        assert breaker.state == "half_open"
        if fails:
            straggler.fail()
    assert breaker.state == "half_open"


def test_concurrency_caps_calls_in_flight_and_is_no_failure(guard):
    breaker = guard.breaker("b", concurrency=2, min_calls=1)
    for _ in range(2):
        with breaker.permit(), breaker.permit(), pytest.raises(Overloaded) as refusal:
            breaker.permit()
    assert (refusal.value.status, breaker.state) == (503, "closed")


def test_permit_serves_async_with(guard):
    async def main():
        async with guard.breaker("b", min_calls=1).permit():
            raise OSError("down")

    with pytest.raises(OSError, match="down"):
        asyncio.run(main())
    assert guard.breaker("b").state == "open"


def test_same_name_is_the_same_breaker_whichever_gives_the_settings(guard):
    early = guard.breaker("b")
    assert guard.breaker("b", min_calls=1, recovery=1) is early
    assert guard.breaker("b", recovery="1000ms") is guard.breaker("b") is early
    assert (play(early, "x"), guard.breaker("other").state) == ("open", "closed")
    with pytest.raises(ConfigError, match='breaker "b": min_calls differs'):
        guard.breaker("b", min_calls=2)


def test_routes_breaker_goes_by_the_rules_name(make_guard):
    guard = make_guard(Rule("route", breaker={"min_calls": 1}))
    assert play(guard.breaker("route"), "x") == "open"


def test_newcomer_finds_it_open_with_its_original_deadline(make_guard, clock, state_dir):
    with make_guard(state_dir=state_dir) as first:
        play(first.breaker("b"), "x" * 20)
        clock.advance(4)
        with pytest.raises(BreakerOpen) as refusal:
            make_guard(state_dir=state_dir).breaker("b").permit()
    assert refusal.value.retry_after == 1


def test_settings_published_while_others_are_being_applied_win(guard, monkeypatch):
    breaker = guard.breaker("engine")
    play(breaker, ".")  # the first call applies the live config, which is empty

    def publish_meanwhile(**given):
        monkeypatch.setattr("pyguard.breaker.BreakerSettings", BreakerSettings)
        breaker._publish({"concurrency": 1})  # as the thread that compiles rules may
        return BreakerSettings(**given)

    monkeypatch.setattr("pyguard.breaker.BreakerSettings", publish_meanwhile)
    breaker._adopt({"concurrency": 5})
    with breaker.permit(), pytest.raises(Overloaded):
        breaker.permit()
