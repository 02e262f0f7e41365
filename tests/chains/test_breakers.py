"""What a breaker makes of deadlines, declined calls and predicates, and how it backs off."""

import asyncio
from contextlib import suppress

import pytest

from pyguard import BreakerOpen, ConfigError, Rule, time_left
from pyguard.middleware import WSGIMiddleware
from tests.support.clients import call_wsgi, make_environ


def in_request(guard, milliseconds, work):
    def view(environ, start_response):
        with suppress(TimeoutError, asyncio.CancelledError, BreakerOpen):
            work()
        start_response("200 OK", [])
        return []

    environ = make_environ(headers={"X-Request-Timeout-Ms": str(milliseconds)})
    call_wsgi(WSGIMiddleware(view, guard), environ)


def call(breaker, clock=None, seconds=0, error=None):
    with breaker.permit() as permit:
        if clock:
            clock.advance(seconds)
        if error == "fail":
            permit.fail()
        elif error == "declined":
            permit._count_as("declined")
        elif error:
            raise error


def failed(guard, name="engine"):
    return guard.stats()["breakers"][name]["failed"]


cut_short = pytest.mark.parametrize("error", [TimeoutError, asyncio.CancelledError, "fail"])


@cut_short
@pytest.mark.parametrize(("deadline", "failures"), [(50, 0), (399, 0), (400, 1), (2000, 1)])
def test_call_that_a_deadline_cuts_short_fails_after_four_times_the_usual_time(
    make_guard, clock, error, deadline, failures
):
    guard = make_guard()
    call(engine := guard.breaker("engine"), clock, 0.1)
    clock.advance(86400)  # the usual time is remembered however old
    in_request(guard, deadline, lambda: call(engine, clock, deadline / 1000, error))
    assert failed(guard) == failures


@cut_short
@pytest.mark.parametrize(("deadline", "failures"), [(12, 0), (99, 0), (101, 1)])
def test_quick_dependency_is_given_time_to_connect(make_guard, clock, error, deadline, failures):
    guard = make_guard()
    call(engine := guard.breaker("engine"), clock, 0.002)
    in_request(guard, deadline, lambda: call(engine, clock, deadline / 1000, error))
    assert failed(guard) == failures


@cut_short
def test_breaker_that_has_seen_no_success_counts_no_deadline(make_guard, clock, error):
    guard = make_guard()
    engine = guard.breaker("engine", min_calls=2)
    for _ in range(5):
        in_request(guard, 60_000, lambda: call(engine, clock, 59.999, error))
    assert (failed(guard), engine.state) == (0, "closed")


@cut_short
def test_failure_well_before_the_deadline_counts(make_guard, clock, error):
    guard = make_guard()
    in_request(guard, 1000, lambda: call(guard.breaker("engine"), clock, 0.5, error))
    assert failed(guard) == 1


@pytest.mark.parametrize("outcome", [504, TimeoutError()], ids=repr)
@pytest.mark.parametrize(("deadline", "failures"), [(50, 0), (1000, 1)])
def test_short_deadlines_cannot_open_a_routes_breaker(serve, clock, outcome, deadline, failures):
    client = serve(Rule("engine", breaker=True))
    usual = client.start().admitted()
    clock.advance(0.1)
    usual.finish()
    late = client.start(headers={"X-Request-Timeout-Ms": str(deadline)}).admitted()
    clock.advance(deadline / 1000)
    with suppress(TimeoutError):
        late.finish(outcome)
    assert failed(client.guard) == failures


def test_client_that_reads_past_its_deadline_cannot_open_a_routes_breaker(make_guard, clock):
    def view(environ, start_response):
        start_response("200 OK", [])
        clock.advance(0.1)
        yield b"a"
        if time_left() == 0:
            raise TimeoutError

    guard = make_guard(Rule("engine", breaker=True))
    app = WSGIMiddleware(view, guard)
    call_wsgi(app, make_environ())
    body = app(make_environ(headers={"X-Request-Timeout-Ms": "1000"}), lambda *_: None)
    next(body)
    clock.advance(5)
    with pytest.raises(TimeoutError):
        next(body)
    assert failed(guard) == 0


def decline(breaker, count=30):
    with suppress(BreakerOpen):
        for _ in range(count):
            call(breaker, error="declined")
    return breaker.state


def test_declined_calls_count_only_after_a_whole_window_with_no_success(make_guard, clock):
    engine = make_guard().breaker("engine")
    for _ in range(5):
        call(engine)
        clock.advance(9.9)
        assert decline(engine) == "closed"
    clock.advance(1.2)
    assert decline(engine) == "open"


def test_new_or_probing_breaker_gives_a_dependency_a_window_to_succeed(make_guard, clock):
    engine = make_guard().breaker("engine")
    for state in "closed", "half_open", "half_open":
        assert decline(engine) == state
        clock.advance(9.9)
        assert decline(engine) == state
        clock.advance(0.1)
        assert decline(engine) == "open"
        clock.advance(60)
    for _ in "ab":
        decline(engine)
        call(engine)
    assert engine.state == "closed"


def test_ignore_takes_predicates_beside_classes(make_guard, caplog):
    guard = make_guard()
    engine = guard.breaker("engine", ignore=[KeyError, lambda error: error.errno == 404])
    counts = []
    for error in KeyError(), OSError(404, ""), OSError(500, ""), ValueError("secret"):
        with pytest.raises(type(error)):
            call(engine, error=error)
        counts.append(failed(guard))
    assert counts == [0, 0, 1, 2]
    assert 'breaker "engine": ignore raised AttributeError; the error counts' in caplog.text
    assert "secret" not in caplog.text.partition("\n")[0]


def test_routes_breaker_takes_a_predicate(serve):
    client = serve(Rule("engine", breaker={"ignore": lambda error: "gone" in str(error)}))
    for text in "gone", "broken":
        with pytest.raises(LookupError):
            client.get(outcome=LookupError(text))
    assert failed(client.guard) == 1


def times_open(breaker, clock, count):
    found = []
    for _ in range(count):
        call(breaker, error="fail")
        with pytest.raises(BreakerOpen) as caught:
            call(breaker)
        found.append(caught.value.retry_after)
        clock.advance(found[-1])
    return found


def test_time_open_doubles_up_to_max_recovery_and_starts_afresh(make_guard, clock):
    engine = make_guard().breaker("engine", consecutive_failures=1, recovery=5, max_recovery=30)
    assert times_open(engine, clock, 80) == [5, 10, 20, *[30] * 77]
    call(engine)
    call(engine)
    assert times_open(engine, clock, 3) == [5, 10, 20]
    engine.reset()
    assert times_open(engine, clock, 2) == [5, 10]


def test_max_recovery_is_off_by_default_and_can_be_published(make_guard, clock):
    guard = make_guard()
    engine = guard.breaker("engine", consecutive_failures=1)
    assert times_open(engine, clock, 3) == [5, 5, 5]
    guard.publish('[breakers.engine]\nmax_recovery = "1m"')
    engine.reset()
    assert times_open(engine, clock, 3) == [5, 10, 20]


def test_released_command_works_beside_max_recovery(released, make_guard):
    released.run("guard = Guard('test', max_keys=1000)")
    settings = {"recovery": 2, "max_recovery": 60}
    guard = make_guard(Rule("route", breaker=settings), clock=None)
    guard.breaker("engine", **settings)
    stored = guard._parts.manifest.read()
    assert stored["arguments"]["rules"][0]["breaker"] == settings
    assert stored["breakers"]["engine"]["max_recovery"] == 60 * 10**9
    released.run("from pyguard.cli import main; assert main(['rules', 'show']) == 0")


async def asks(error):
    return True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recovery": 9, "max_recovery": "5s"}, 'max_recovery "5s": must be at least its recovery'),
        ({"ignore": [int]}, "exception classes, or predicates"),
        ({"ignore": [lambda: True]}, r"must take the arguments \(exception\)"),
        ({"ignore": asks}, "not an async one"),
    ],
)
def test_bad_setting_is_named(make_guard, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_guard().breaker("engine", **settings)
