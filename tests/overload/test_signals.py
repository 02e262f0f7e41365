"""Shedding, with ages given by X-Request-Start. The guard's clock is fake; the stamp's is real."""

import asyncio
import time

import pytest

from pyguard import Overload, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.clients import PEER, WSGIClient, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until

MAX_WAIT = 50  # long, so that the machine's own delays do not matter
QUIET = Overload(MAX_WAIT, sampler=lambda: (0, 0))
FORMS = {
    "nginx": lambda at: f"t={at:.3f}",
    "nginx-bare": lambda at: f"{at:.3f}",
    "haproxy": lambda at: f"t={at * 1e6:.0f}",
    "heroku": lambda at: f"{at * 1e3:.0f}",
    "nanoseconds": lambda at: f"t={at * 1e9:.0f}",
    "appended": lambda at: f"t=1.5, t={at:.3f}",
}


def view(environ, start_response):
    start_response("200 OK", [])
    return []


async def async_view(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


def aged(seconds, form=FORMS["nginx"]):
    return {"X-Request-Start": form(time.time() - seconds)}


@pytest.fixture
def proxied(serve):
    return lambda *rules, **options: serve(
        *rules, **{"overload": QUIET, "trusted_proxies": [PEER], **options}
    )


def status(client, age, path="/"):
    return client.get(path, headers=aged(age)).status


@pytest.mark.parametrize("form", FORMS)
def test_each_proxys_form_is_read(proxied, form):
    client = proxied()
    statuses = [client.get(headers=aged(age, FORMS[form])).status for age in (0, 45, 55)]
    assert statuses == [200, 200, 503]


@pytest.mark.parametrize(
    "stamp",
    [
        *["", "t=", ".", "t=.", "soon", "t=-1.5", "nan", "inf", "1e9", "0", "0.0", "1.2.3", "²."],
        *["9" * 32, "9" * 5000, "t=1\x00.5", ","],
        pytest.param(lambda at: f"t={at:.0f}", id="whole-seconds"),
        pytest.param(lambda at: f"t={at + 3600:.3f}", id="future"),
        pytest.param(lambda at: f"t={at - 86400:.3f}", id="yesterday"),
    ],
    ids=lambda stamp: repr(stamp[:8]),
)
def test_unusable_stamp_is_ignored(proxied, stamp):
    client = proxied()
    headers = aged(100, stamp) if callable(stamp) else {"X-Request-Start": stamp}
    assert client.get(headers=headers).status == 200


@pytest.mark.parametrize(
    ("trusted", "expected"), [(None, 200), (["10.0.0.0/8"], 200), (["unix"], 200), (1, 503)]
)
def test_only_a_trusted_peers_stamp_counts(proxied, trusted, expected):
    assert status(proxied(trusted_proxies=trusted), 100) == expected


@pytest.mark.parametrize("overload", [None, Overload(None)])
def test_queue_age_is_off_unless_asked_for(proxied, overload):
    assert status(proxied(overload=overload), 500) == 200


def test_server_with_no_signal_is_logged_once_and_shown(make_guard, caplog):
    client = WSGIClient(make_guard(overload=QUIET, trusted_proxies=1))
    assert client.statuses(3) == [200] * 3
    assert caplog.text.count("does not say how long") == 1
    assert not client.guard.stats()["overload"]["has_signal"]
    status(client, 0)
    assert client.guard.stats()["overload"]["has_signal"]


def test_server_whose_queue_is_unseen_excuses_the_stamp_of_an_idle_thread(make_guard):
    app = WSGIMiddleware(view, make_guard(overload=QUIET, trusted_proxies=1))
    environ = make_environ(headers=aged(100)) | {"SERVER_SOFTWARE": "cheroot"}
    assert [call_wsgi(app, dict(environ)).status for _ in range(3)] == [200] * 3


def test_loop_that_is_run_afresh_for_each_request_is_not_blocked(make_guard):
    app = ASGIMiddleware(async_view, make_guard(overload=Overload(0.1)))
    with asyncio.Runner() as runner:
        assert runner.run(call_asgi(app, make_scope())).status == 200
        time.sleep(0.2)  # what would be the lag
        assert runner.run(call_asgi(app, make_scope())).status == 200


@in_loop
async def test_event_loops_lag_is_an_age(make_guard):
    app = ASGIMiddleware(async_view, make_guard(overload=Overload(0.1)))
    assert (await call_asgi(app, make_scope())).status == 200
    time.sleep(0.2)  # the lag itself
    assert (await call_asgi(app, make_scope())).status == 503
    while (await call_asgi(app, make_scope())).status != 200:
        await asyncio.sleep(0.01)


def test_exempt_request_is_never_shed(proxied):
    client = proxied(exempt=["/healthz"])
    assert [status(client, 500, path) for path in ("/healthz", "/")] == [200, 503]


def test_shed_request_keeps_nothing_and_runs_no_key(proxied):
    calls = []

    def noting(value):
        return lambda request: calls.append(value) or value

    rule = Rule("r", rate=noting("1/day"), key=noting("k"), cost=noting(1), concurrency=1)
    client = proxied(rule)
    shed = client.get(headers=aged(100))
    assert (shed.status, shed.json["detail"], calls) == (503, "The service is busy.", [])
    assert 1 <= int(shed.headers["Retry-After"]) == shed.json["retry_after"] <= 3
    assert [status(client, 0), status(client, 0)] == [200, 429]
    assert client.guard.stats()["overload"]["shed"] == {"low": 0, "normal": 1, "high": 0}


@pytest.fixture
def ranked(proxied):
    return proxied(*(Rule(name, path=f"/{name}", priority=name) for name in ("low", "high")))


def test_lone_burst_is_ridden_out(ranked, clock):
    for age in [*range(0, MAX_WAIT - 5), 0]:
        assert [status(ranked, age, path) for path in ("/low", "/", "/high")] == [200] * 3
        clock.advance(1)


def test_standing_queue_is_cut_low_priority_first(ranked):
    def shortest_shed(path):
        return next(age for age in range(1, 60, 2) if status(ranked, age, path) == 503)

    assert status(ranked, 0, "/high") == 200
    assert {status(ranked, MAX_WAIT + 5) for _ in range(50)} == {503}
    assert [shortest_shed(path) for path in ("/low", "/", "/high")] == [3, 11, 51]


@pytest.mark.parametrize(
    ("give", "expected"),
    [
        (lambda request: request.headers["X-Lane"], "high"),
        (lambda _: " Low ", "low"),
        (lambda _: None, "normal"),
        (lambda _: "urgent", "normal"),
        (lambda _: 1 / 0, "normal"),
    ],
    ids=["header", "spelling", "none", "unknown", "raises"],
)
def test_priority_may_be_a_callable(proxied, give, expected):
    client = proxied(Rule("lanes", priority=give))
    assert client.get(headers=aged(100) | {"X-Lane": "high"}).status == 503
    shed = client.guard.stats()["overload"]["shed"]
    assert shed == dict.fromkeys(shed, 0) | {expected: 1}


def test_override_method_cannot_raise_a_callables_priority(proxied):
    client = proxied(Rule("lanes", priority=lambda r: "high" if r.method == "GET" else "low"))
    assert client.get(headers=aged(100) | {"X-HTTP-Method-Override": "POST"}).status == 503
    assert client.guard.stats()["overload"]["shed"]["low"] == 1


def test_key_that_raises_falls_back_to_the_address(proxied, caplog):
    client = proxied(overload=Overload(MAX_WAIT, key=lambda _: 1 / 0, sampler=lambda: (0, 0)))
    assert [status(client, 0), status(client, 100)] == [200, 503]
    assert "overload: key raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("overload", [QUIET, None])
def test_rule_has_its_own_max_wait(proxied, overload):
    client = proxied(
        Rule("hasty", path=["/hasty", "/both"], max_wait=10),
        Rule("patient", path=["/patient", "/both"], max_wait="200s"),
        overload=overload,
    )
    asked = [("/hasty", 5), ("/hasty", 20), ("/both", 20), ("/patient", 100), ("/patient", 300)]
    assert [status(client, age, path) for path, age in asked] == [200, 503, 503, 200, 503]


def test_rules_own_wait_does_not_count(proxied, clock):
    client = proxied(Rule("line", concurrency=1, wait=1000))
    holder = client.start().admitted()
    waiter = client.start(headers=aged(40))
    wait_until(lambda: client.guard.stats()["overload"]["queue_age"]["sum"] > 39)
    clock.advance(5 * MAX_WAIT)
    holder.finish()
    assert waiter.admitted().finish().status == 200
