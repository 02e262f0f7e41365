"""How long what a killed worker held stays out of use: the worst of several kills."""

import multiprocessing
import signal
import time
from contextlib import suppress

import pytest
from werkzeug.test import create_environ

from benchmarks.report import Row, at_most
from pyguard import Refused, Rule
from pyguard.middleware import WSGIMiddleware

KINDS = ["rule's slot", "breaker's slot", "probe"]
ROWS = [
    Row(f"Back after a worker is killed: a {kind}", kind, target=at_most(1000), unit="ms")
    for kind in KINDS
]

KILLS = 10
GIVE_UP_SECONDS = 60


def through_rule(make_guard):
    def app(environ, start_response):
        environ["work"]()
        start_response("200 OK", [])
        return []

    guarded = WSGIMiddleware(app, make_guard(Rule("one", concurrency=1)))

    def attempt(work):
        statuses = []
        list(guarded(create_environ() | {"work": work}, lambda status, _: statuses.append(status)))
        return statuses == ["200 OK"]

    return attempt


def through_breaker(breaker):
    def attempt(work):
        with suppress(Refused), breaker.permit():
            work()
            return True
        return False

    return attempt


def half_open_breaker(guard):
    breaker = guard.breaker("one", min_calls=1, recovery="1ms", probes=1, successes=1000)
    with breaker.permit() as permit:
        permit.fail()
    time.sleep(0.01)
    assert breaker.state == "half_open"
    return breaker


def time_one_kill(attempt):
    """``attempt(work)`` runs ``work`` while holding the only place, and says whether it could."""
    context = multiprocessing.get_context("fork")
    holding = context.Semaphore(0)
    worker = context.Process(target=attempt, args=[lambda: (holding.release(), signal.pause())])
    worker.start()
    try:
        assert holding.acquire(timeout=GIVE_UP_SECONDS)
        assert not attempt(lambda: None)  # the worst case: it has only just been seen alive
        killed = time.perf_counter()
        worker.kill()
        while not attempt(lambda: None):
            assert time.perf_counter() - killed < GIVE_UP_SECONDS
            time.sleep(0.001)
        return time.perf_counter() - killed
    finally:
        worker.kill()
        worker.join()


@pytest.mark.parametrize("kind", KINDS)
def test_recovery(figures, make_guard, kind):
    if kind == "rule's slot":
        attempt = through_rule(make_guard)
    elif kind == "breaker's slot":
        attempt = through_breaker(make_guard().breaker("one", concurrency=1))
    else:
        attempt = through_breaker(half_open_breaker(make_guard()))
    figures[kind] = max(time_one_kill(attempt) for _ in range(KILLS))
