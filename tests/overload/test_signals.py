"""Shedding, with ages given by X-Request-Start. The guard's clock is fake; the stamp's is real."""

import asyncio
import time

import pytest

from pyguard import Overload, Rule
from pyguard.middleware import ASGIMiddleware
from tests.support.clients import PEER, WSGIClient, call_asgi, make_scope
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


def test_proxy_whose_clock_is_behind_is_allowed_for(proxied, clock, caplog):
    client = proxied()
    for _ in range(20):
        status(client, 200)
        clock.advance(1)
    assert [status(client, age) for age in (200, 210, 300)] == [200, 200, 503]
    assert caplog.text.count("clock is probably behind") == 1
    assert [status(client, age) for age in (0, 200)] == [200, 503]  # it has been set right


def test_new_worker_inherits_the_skew(proxied, clock, state_dir):
    first = proxied(state_dir=state_dir)
    for _ in range(20):
        status(first, 200)
        clock.advance(1)
    assert [status(proxied(state_dir=state_dir), age) for age in (200, 300)] == [200, 503]
    assert status(first, 0) == 200  # it has been set right
    assert status(proxied(state_dir=state_dir), 200) == 503


def test_new_worker_does_not_inherit_a_standing_queue_as_skew(proxied, clock, state_dir):
    first = proxied(state_dir=state_dir)
    for _ in range(20):
        assert status(first, 40) == 200
        clock.advance(1)
    assert status(proxied(state_dir=state_dir), 60) == 503


ON_TIME, BEHIND, FAR_BEHIND = "10.0.0.1", "10.0.0.2", "10.0.0.3"


def through(client, proxy, age, path="/"):
    return client.get(path, headers=aged(age), peer=proxy).status


@pytest.mark.parametrize("common", [0, 80])
def test_each_of_several_proxies_has_its_own_skew(proxied, clock, caplog, state_dir, common):
    options = {"trusted_proxies": ["10.0.0.0/8"], "state_dir": state_dir}
    client = proxied(**options)
    skews = {ON_TIME: common, BEHIND: common + 100, FAR_BEHIND: common + 300}
    for _ in range(20):
        for proxy, skew in skews.items():
            through(client, proxy, skew)
        clock.advance(1)
    assert caplog.text.count("clock is probably behind") == 1
    for worker in (client, proxied(**options)):
        for proxy, skew in skews.items():
            assert [through(worker, proxy, skew + age) for age in (0, 20, 70)] == [200, 200, 503]
    assert [through(client, BEHIND, common + age) for age in (0, 100)] == [200, 503]  # set right
    assert through(client, FAR_BEHIND, skews[FAR_BEHIND]) == 200
    client.guard.reset()
    assert through(client, FAR_BEHIND, skews[FAR_BEHIND]) == 503


@pytest.mark.parametrize("calm_seconds", range(20, 26))
def test_standing_queue_is_no_skew_of_a_proxy_that_joins_it(proxied, clock, calm_seconds):
    client = proxied(Rule("patient", path="/patient", max_wait=200), trusted_proxies=["10.0.0.0/8"])
    for _ in range(calm_seconds):
        assert [through(client, ON_TIME, 0) for _ in range(2)] == [200, 200]
        clock.advance(1)
    for _ in range(20):
        assert through(client, ON_TIME, 70, "/patient") == 200
        assert {through(client, proxy, 70) for proxy in [ON_TIME, BEHIND] * 10} == {503}
        clock.advance(1)


def test_server_with_no_signal_is_logged_once(make_guard, caplog):
    assert WSGIClient(make_guard(overload=QUIET)).statuses(3) == [200] * 3
    assert caplog.text.count("does not say how long") == 1


@in_loop
async def test_event_loops_lag_is_an_age(make_guard):
    async def view(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})

    app = ASGIMiddleware(view, make_guard(overload=Overload(0.1)))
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


def test_standing_queue_is_cut_low_priority_first(ranked, clock):
    def served(path):
        return sum(status(ranked, age, path) == 200 for age in range(45, 6, -2))

    status(ranked, 0)
    for _ in range(10):  # it has to have been served from, or it could be a clock's skew
        status(ranked, 0)
        clock.advance(1)
    for _ in range(10 * MAX_WAIT):
        status(ranked, 45, "/high")
        clock.advance(1)
    assert served("/low") < served("/") < served("/high")
    assert status(ranked, MAX_WAIT + 5, "/high") == 503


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
