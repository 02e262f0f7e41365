"""A call's own timeout, the request's deadline, and the header that passes them on."""

import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from pyguard import Refused
from pyguard.clients import time_limits
from pyguard.middleware.wsgi import WSGIMiddleware
from tests.clients.conftest import Aiohttp, counts
from tests.support.clients import call_wsgi, make_environ

HEADER = "X-Request-Timeout-Ms"


@pytest.fixture
def skip(monkeypatch):
    """Makes a step of an upstream's script that seems, to the call, to take some seconds."""
    skipped = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr(time_limits, "time", clock)
    return lambda seconds, step: lambda: skipped.append(seconds) or step


def test_call_that_timed_out_is_not_retried(make_client, make_upstream, guard):
    upstream, client = make_upstream("hang"), make_client()
    with pytest.raises(client.Timeout) as caught:
        client.send(upstream.url, timeout=0.05)
    assert not isinstance(caught.value, Refused)
    assert counts(guard, upstream) == {"served": 1, "refused": 0, "failed": 1, "state": "closed"}


def test_no_attempt_starts_after_the_timeout(make_client, make_upstream, skip):
    upstream, client = make_upstream(skip(20, 502)), make_client(timeout=30)
    assert (client.send(upstream.url).status_code, len(upstream.seen)) == (502, 2)


def test_calls_own_timeout_bounds_its_retries(make_client, make_upstream, skip):
    upstream, client = make_upstream(skip(20, 502)), make_client(timeout=3600)
    if isinstance(client, Aiohttp):
        pytest.skip("aiohttp enforces a call's own timeout itself")
    assert (client.send(upstream.url, timeout=30).status_code, len(upstream.seen)) == (502, 2)


def test_pause_that_would_outlast_the_timeout_is_not_taken(make_client, make_upstream):
    upstream = make_upstream((502, {"Retry-After": "50"}))
    assert make_client(timeout=60, max_pause=60).send(upstream.url).status_code == 502


def test_retry_gets_what_is_left_and_is_not_blamed_for_it(
    make_client, make_upstream, guard, monkeypatch
):
    def monotonic():  # 50 ms are left once the first attempt has arrived, and none after a retry
        return 3600 if counts(guard, upstream)["served"] == 2 else 3599.95 * len(upstream.seen)

    upstream, client = make_upstream(502, "hang"), make_client(timeout=3600)
    guard.breaker(upstream.url)
    monkeypatch.setattr(time_limits, "time", SimpleNamespace(monotonic=monotonic))
    with pytest.raises(client.Timeout):
        client.send(upstream.url)
    assert counts(guard, upstream) == {"served": 2, "refused": 0, "failed": 1, "state": "closed"}


def test_nothing_is_sent_with_no_time_left(make_client, make_upstream, guard, clock, within):
    upstream, client = make_upstream(200), make_client()
    with pytest.raises(client.Timeout) as caught:
        within(1, lambda: (clock.advance(1), client.send(upstream.url)))
    assert (caught.value.cause, caught.value.name) == ("deadline", upstream.url)
    assert (upstream.seen, counts(guard, upstream)["served"]) == ([], 0)


def test_deadline_that_escapes_a_view_is_a_503(make_client, make_upstream, guard):
    upstream, client = make_upstream("hang"), make_client()
    app = WSGIMiddleware(lambda *_: client.send(upstream.url), guard)
    assert call_wsgi(app, make_environ(headers={HEADER: "20"})).status == 503


@pytest.mark.parametrize("step", ["hang", "stall"])
def test_short_deadlines_cost_neither_the_breaker_nor_the_budget(
    make_client, make_upstream, guard, clock, within, step
):
    upstream, client = make_upstream(step), make_client(min_calls=1, concurrency=1)
    with guard.breaker(upstream.url).permit():
        clock.advance(1)
    for _ in range(3):
        with pytest.raises(client.Timeout) as caught:
            within(0.02, client.send, upstream.url)
        assert caught.value.cause == "deadline"
    assert counts(guard, upstream) == {"served": 4, "refused": 0, "failed": 0, "state": "closed"}


def test_call_that_hangs_until_its_deadline_fails(make_client, make_upstream, guard, clock, within):
    upstream, client = make_upstream(lambda: clock.advance(5) or "drop"), make_client()
    with guard.breaker(upstream.url).permit():
        clock.advance(1)
    with pytest.raises(client.Error):
        within(5, client.send, upstream.url)
    assert (len(upstream.seen), counts(guard, upstream)["failed"]) == (1, 1)


@pytest.mark.parametrize("step", ["hang", "drop", 504])
def test_upload_that_trickles_until_its_deadline_is_not_the_upstreams(
    make_client, make_upstream, guard, clock, within, step
):
    def upload():
        yield b"sample"
        clock.advance(30)

    upstream, client = make_upstream(step), make_client(min_calls=1)
    with guard.breaker(upstream.url).permit():
        clock.advance(1)
    with suppress(client.Error):
        within(0.05 if step == "hang" else 30, client.send, upstream.url, "PUT", upload())
    assert counts(guard, upstream) == {"served": 2, "refused": 0, "failed": 0, "state": "closed"}


@pytest.mark.parametrize("answer", [504, (503, {"Retry-After": "1"})])
def test_upstream_that_gives_up_at_the_deadline_is_not_blamed(
    make_client, make_upstream, guard, clock, within, answer
):
    upstream = make_upstream(lambda: clock.advance(30) or answer)
    client = make_client(min_calls=1, propagate=True)
    for _ in range(3):
        client.drop(within(30, client.open, upstream.url))
    assert counts(guard, upstream) == {"served": 3, "refused": 0, "failed": 0, "state": "closed"}


def test_body_that_trickles_ends_at_the_deadline(make_client, make_upstream, make_guard):
    guard = make_guard(name="real", clock=None)
    upstream, client = make_upstream("trickle"), make_client(guard)
    app = WSGIMiddleware(lambda *_: client.send(upstream.url), guard)
    assert call_wsgi(app, make_environ(headers={HEADER: "200"})).status == 503


def test_header_has_the_time_left_at_each_attempt(make_client, make_upstream, clock, within):
    upstream = make_upstream(lambda: clock.advance(10) or 502, 200)
    within(30, make_client(timeout=3600, propagate=True).send, upstream.url)
    assert upstream.timeouts == ["30000", "20000"]


def test_redirect_gets_the_time_left_then(make_client, make_upstream, clock, within):
    other = make_upstream(200)
    upstream = make_upstream(lambda: clock.advance(10) or (302, {"Location": other.url}))
    within(30, make_client(timeout=3600, propagate=True).send, upstream.url)
    assert (upstream.timeouts, other.timeouts) == (["30000"], ["20000"])


@pytest.mark.parametrize(
    ("timeout", "own", "most"),
    [(100, None, 100), (3600, "200000", 200), (3600, "9000000", 300), (3600, "-1", 300)],
)
def test_header_is_the_soonest_of_deadline_timeout_and_callers_header(
    make_client, make_upstream, within, timeout, own, most
):
    upstream, client = make_upstream(200), make_client(timeout=timeout, propagate=True)
    within(300, client.send, upstream.url, headers={HEADER.lower(): own} if own else {})
    assert most - 100 < int(upstream.timeouts[0]) / 1000 <= most


def test_header_is_sent_only_if_asked_for_and_known(make_client, make_upstream, within):
    upstream = make_upstream(200)
    within(30, make_client().send, upstream.url)
    make_client(timeout=None, propagate=True).send(upstream.url)
    assert upstream.timeouts == [None, None]
