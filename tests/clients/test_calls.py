"""What every client does alike, against real servers."""

import gc
import socket
import time

import pytest

from pyguard import BreakerOpen, ConfigError, Overloaded
from tests.clients.conftest import Aiohttp, counts
from tests.support.waiting import wait_until

NEVER_OPENS = {"min_calls": 10**6}
BUSY = (503, {"Retry-After": "0"})


@pytest.mark.parametrize("mishap", [502, 503, 504, "drop", (502, {"Retry-After": "0"})])
def test_transient_failure_is_retried_with_the_same_body(make_client, make_upstream, mishap):
    upstream = make_upstream(mishap, mishap, 200)
    response = make_client(concurrency=1).send(upstream.url, "PUT", b"sample")
    assert (response.status_code, response.content) == (200, b"body")
    assert upstream.seen == [("PUT", b"sample")] * 3


@pytest.mark.parametrize(
    ("step", "method", "body", "attempts"),
    [
        (503, "GET", None, 3),
        (503, "HEAD", None, 3),
        ((503, {"Retry-After": "soon"}), "DELETE", None, 3),
        (503, "POST", b"x", 1),
        (503, "PATCH", b"x", 1),
        (503, "PUT", [b"x"], 1),
        (500, "GET", None, 1),
        (404, "GET", None, 1),
        (429, "GET", None, 1),
        ((429, {"Retry-After": "0"}), "GET", None, 1),
        ((503, {"Retry-After": "0"}), "GET", None, 1),
        ((502, {"Retry-After": "3"}), "GET", None, 1),
    ],
)
def test_caller_gets_the_last_answer(make_client, make_upstream, step, method, body, attempts):
    upstream = make_upstream(step)
    body = iter(body) if isinstance(body, list) else body
    response = make_client().send(upstream.url, method, body)
    assert response.status_code == (step[0] if isinstance(step, tuple) else step)
    assert response.content == (b"" if method == "HEAD" else b"body")
    assert len(upstream.seen) == attempts


def test_retry_does_not_come_before_retry_after(make_client, make_upstream):
    upstream = make_upstream((503, {"Retry-After": "0.2"}), 200)
    client = make_client(retry_statuses=[503])
    start = time.monotonic()
    assert client.send(upstream.url).status_code == 200
    assert time.monotonic() - start >= 0.2


def test_lost_connection_is_retried_no_more_than_retries_allow(make_client, make_upstream):
    upstream, client = make_upstream("drop"), make_client(retries=1)
    with pytest.raises(client.Error):
        client.send(upstream.url)
    assert len(upstream.seen) == 2


@pytest.mark.parametrize(
    ("step", "state"), [((429, {"Retry-After": "1"}), "closed"), (BUSY, "open")]
)
def test_refusal_counts_only_as_a_503_after_a_window_with_no_success(
    make_client, make_upstream, guard, clock, step, state
):
    upstream, client = make_upstream(200, step), make_client(min_calls=1, window=10)
    for _ in range(4):
        client.send(upstream.url)
        clock.advance(2)
    assert counts(guard, upstream) == {"served": 4, "refused": 0, "failed": 0, "state": "closed"}
    clock.advance(10)
    client.send(upstream.url)
    assert counts(guard, upstream)["state"] == state


def test_429_does_not_dilute_failures(make_client, make_upstream, guard):
    upstream, client = make_upstream(429, 429, 429, 500), make_client(min_calls=2)
    for _ in range(5):
        client.send(upstream.url)
    assert counts(guard, upstream)["state"] == "open"


@pytest.mark.parametrize(
    ("settings", "step", "attempts", "failed"),
    [
        ({"retry_statuses": [429, 409]}, 429, 3, 0),
        ({"retry_statuses": [429, 409]}, 409, 3, 0),
        ({"retry_statuses": []}, 502, 1, 1),
        ({"failure_statuses": [500]}, 501, 1, 0),
        ({"failure_statuses": {429}}, 429, 1, 1),
        ({"failure_statuses": range(500, 600), "retry_statuses": [503]}, BUSY, 3, 3),
    ],
)
def test_listed_statuses_replace_the_defaults(
    make_client, make_upstream, guard, settings, step, attempts, failed
):
    upstream = make_upstream(step)
    make_client(**settings).send(upstream.url)
    assert (len(upstream.seen), counts(guard, upstream)["failed"]) == (attempts, failed)


def test_failing_upstream_gets_a_fifth_more_calls_from_all_workers(
    make_client, make_upstream, workers
):
    upstream = make_upstream(503)

    def call(_):
        client = make_client(**NEVER_OPENS)
        return {client.send(upstream.url).status_code for _ in range(25)}

    assert workers.race(4, call) == [{503}] * 4
    assert 120 <= len(upstream.seen) <= 123


def test_breaker_opens_for_one_upstream_and_recovers(make_client, make_upstream, clock):
    sick, well = make_upstream(500, 500, 200), make_upstream(200)
    client = make_client(min_calls=2)
    assert [client.send(f"{sick.url}/{path}").status_code for path in "ab"] == [500, 500]
    with pytest.raises(BreakerOpen) as caught:
        client.send(sick.url)
    assert isinstance(caught.value, client.Error)
    assert (caught.value.name, caught.value.retry_after, len(sick.seen)) == (sick.url, 5, 2)
    assert client.send(well.url).status_code == 200
    clock.advance(5)
    assert [client.send(sick.url).status_code for _ in range(3)] == [200] * 3


def test_probe_is_not_retried(make_client, make_upstream, clock):
    upstream, client = make_upstream(500, 503), make_client(min_calls=1)
    client.send(upstream.url)
    clock.advance(5)
    assert (client.send(upstream.url).status_code, len(upstream.seen)) == (503, 2)


def test_refused_connection_is_a_failure(make_client, guard):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url, client = f"http://127.0.0.1:{unheard.getsockname()[1]}", make_client()
        with pytest.raises(client.Error):
            client.send(url)
    assert guard.stats()["breakers"][url]["failed"] == 3


@pytest.mark.parametrize(
    ("default", "given"), [(0.05, {}), (0.05, {"timeout": None}), (3600, {"timeout": 0.05})]
)
def test_hung_upstream_times_out(make_client, make_upstream, guard, default, given):
    upstream, client = make_upstream("hang"), make_client(timeout=default, retries=0)
    with pytest.raises(client.Timeout):
        client.send(upstream.url, **given)
    assert counts(guard, upstream)["failed"] == 1


@pytest.mark.parametrize("ending", ["read", "drop", "forget"])
def test_streamed_body_holds_its_slot_to_the_end(make_client, make_upstream, guard, ending):
    upstream, client = make_upstream("slow", 200), make_client(concurrency=1)
    response = client.open(upstream.url)
    with pytest.raises(Overloaded) as caught:
        client.send(upstream.url)
    assert isinstance(caught.value, client.Error)
    upstream.go_on.set()
    if ending == "forget":
        del response
        other = make_upstream(200)

        def is_free():  # a loop keeps its last result, and aiohttp a response until its body is in
            client.send(other.url)
            gc.collect()
            return guard.stats()["slots"]["breakers"][upstream.url]["in_use"] == 0

        wait_until(is_free)
    else:
        getattr(client, ending)(response)
    assert client.send(upstream.url).status_code == 200
    assert counts(guard, upstream) == {"served": 2, "refused": 1, "failed": 0, "state": "closed"}


@pytest.mark.parametrize("mishap", ["cut", "stall"])
def test_broken_body_is_a_failure_and_frees_its_slot(make_client, make_upstream, guard, mishap):
    upstream, client = make_upstream(mishap), make_client(concurrency=1, retries=0)
    with pytest.raises(client.Error):
        client.send(upstream.url, timeout=0.2 if mishap == "stall" else 60)
    assert counts(guard, upstream)["failed"] == 1
    upstream.script = [200]  # on a busy machine, the first call may time out before it is sent
    assert client.send(upstream.url).status_code == 200


def test_probes_with_endless_bodies_close_the_breaker(make_client, make_upstream, guard, clock):
    upstream, client = make_upstream(500, "stall"), make_client(min_calls=1)
    client.send(upstream.url)
    clock.advance(5)
    streams = [client.open(upstream.url) for _ in range(2)]
    clock.advance(60)
    assert counts(guard, upstream)["state"] == "closed"
    for stream in streams:
        client.drop(stream)
    assert counts(guard, upstream)["failed"] == 1


def test_probe_whose_body_breaks_off_opens_it_again(make_client, make_upstream, guard, clock):
    upstream, client = make_upstream(500, 500, "cut"), make_client(min_calls=2, successes=1)
    for _ in range(2):
        client.send(upstream.url)
    clock.advance(5)
    with pytest.raises(client.Error):
        client.send(upstream.url)
    assert counts(guard, upstream)["state"] == "open"


def test_callers_own_mistake_is_not_the_upstreams(make_client, make_upstream, guard):
    upstream, client = make_upstream(200), make_client(concurrency=1, min_calls=1)
    with pytest.raises(client.Error if isinstance(client, Aiohttp) else ZeroDivisionError):
        client.send(upstream.url, "PUT", (1 / 0 for _ in "x"))
    assert client.send(upstream.url).status_code == 200


def test_credentials_appear_nowhere(make_client, make_upstream, guard, caplog):
    upstream, client = make_upstream(500), make_client(min_calls=1)
    url = upstream.url.replace("//", "//ann:hunter2@") + "/hunter2?key=hunter2"
    client.send(url)
    with pytest.raises(BreakerOpen) as caught:
        client.send(url)
    assert upstream.url in caplog.text
    assert "hunter2" not in f"{guard.stats()} {caught.value!r} {caplog.text}"


def test_settings_that_an_upstream_already_has_win(make_client, make_upstream, guard):
    upstream = make_upstream(500)
    guard.breaker(upstream.url, min_calls=2)
    for min_calls in (50, 60):
        make_client(min_calls=min_calls, concurrency=min_calls).send(upstream.url)
    assert counts(guard, upstream)["state"] == "open"


def test_guard_that_is_off_refuses_nothing(make_client, make_upstream, guard):
    upstream, client = make_upstream(500), make_client(min_calls=1)
    guard.close()
    assert [client.send(upstream.url).status_code for _ in range(3)] == [500] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retrys": 1}, 'did you mean "retries"'),
        ({"retries": -1}, "retries -1: must be a whole number"),
        ({"timeout": 0}, "timeout 0: must be from"),
        ({"concurrency": 0}, "concurrency 0"),
        ({"retry_statuses": ["503"]}, "retry_statuses .*: must be a whole number"),
        ({"failure_statuses": range(600)}, "failure_statuses .*: must be a whole number"),
        ({"rate": "4/second; 9/day"}, "must be one rate"),
        ({"rate": "0/second"}, "above zero"),
        ({"propagate": "yes"}, "True or False"),
        ({"fallback": print}, "catch Refused"),
    ],
)
def test_bad_setting_fails_at_once(make_client, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_client(**settings)
