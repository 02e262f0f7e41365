"""Where a request's deadline comes from, and what the gate does about it."""

import asyncio
import time
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import ConfigError, Overload, Rule, time_left
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.clients import PEER, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.waiting import wait_until

OURS, ENVOYS = "X-Request-Timeout-Ms", "X-Envoy-Expected-Rq-Timeout-Ms"
SHED = "shed"


@pytest.fixture(params=["wsgi", "asgi"])
def left_under(request, make_guard):
    """Takes what ``make_guard`` takes. The result sends a request, and returns its time left."""
    seen = []

    def view(environ, start_response):
        seen.append(time_left())
        start_response("200 OK", [])
        return []

    async def async_view(scope, receive, send):
        seen.append(time_left())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    def make(*rules, **options):
        guard = make_guard(*rules, **options)

        def ask(headers=(), target="/"):
            if request.param == "wsgi":
                answer = call_wsgi(
                    WSGIMiddleware(view, guard), make_environ(target, "GET", headers)
                )
            else:
                scope = make_scope(target, "GET", headers)
                answer = asyncio.run(call_asgi(ASGIMiddleware(async_view, guard), scope))
            assert time_left() is None
            return seen.pop() if answer.status == 200 else SHED

        ask.guard = guard
        return ask

    return make


def test_deadline_is_the_soonest_of_the_headers_and_the_rules(left_under):
    ask = left_under(
        Rule("all", path="/scan/*", deadline="3s"),
        Rule("quick", path="/scan/quick", deadline=1),
        Rule("trial", deadline="1ms", shadow=True),
    )
    assert [ask(target=path) for path in ("/", "/scan/full", "/scan/quick")] == [None, 3, 1]
    assert [ask({name: " 1500.5 "}) for name in (OURS, ENVOYS)] == [1.5005, 1.5005]
    assert ask({OURS: "2500", ENVOYS: "2000"}, "/scan/full") == 2
    assert ask({OURS: "9000"}, "/scan/full") == 3
    assert ask([(OURS, "700"), (OURS, "junk"), (OURS, "600")]) == 0.6
    assert ask({OURS: "86400000"}) == 86400


@pytest.mark.parametrize(
    "junk",
    [
        *["", " ", "soon", "-1", "-0", "+5", "1e3", "nan", "inf", "1.2.3", ".", "5s", "\xb2"],
        *["86400001", "9" * 99, "9" * 5000, "1\x00"],
    ],
    ids=lambda junk: repr(junk[:8]),
)
def test_junk_negative_or_huge_header_is_ignored(left_under, junk):
    ask = left_under(Rule("scan", path="/scan", deadline=2))
    assert [ask({OURS: junk, ENVOYS: junk}, path) for path in ("/", "/scan")] == [None, 2]


def test_no_header_breaks_a_request(left_under):
    ask = left_under()

    @given(st.text("0123456789.,-e \t\xb2\xa0", max_size=12))
    def run(text):
        left = ask({OURS: text})
        assert left in (None, SHED) or 0 < left <= 86400

    run()


def test_request_with_no_time_left_is_shed_and_spends_nothing(left_under):
    refusals = []
    ask = left_under(Rule("all", rate="2/day"), on_refusal=lambda _, it: refusals.append(it))
    assert [ask({OURS: "0"}), ask({ENVOYS: "0"}), ask()] == [SHED, None, None]
    assert [(it.status, it.cause, it.shed) for it in refusals] == [(503, "deadline", True)]
    stats = ask.guard.stats()
    assert (stats["requests"]["shed"], stats["refusals"]["all"]["shed"]) == (1, 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"overload": Overload(500, sampler=lambda: (0, 0))}],
    ids=["plain", "overload"],
)
def test_time_in_the_queue_is_taken_off(left_under, options):
    ask = left_under(Rule("scan", path="/scan", deadline=99), trusted_proxies=[PEER], **options)
    for headers, path in ({OURS: "99000"}, "/"), ({}, "/scan"):
        started = time.time()
        left = ask(headers | {"X-Request-Start": f"t={started - 40:.6f}"}, path)
        assert 59 - (time.time() - started) - 0.001 <= left <= 59.001
        assert ask(headers | {"X-Request-Start": f"t={started - 100:.6f}"}, path) == SHED


def test_proxys_clock_is_not_believed_by_a_guard_that_watches_no_queue(left_under):
    ask = left_under(trusted_proxies=[PEER])
    assert ask({OURS: "15000", "X-Request-Start": f"t={time.time() - 60:.6f}"}) == 15


def test_exempt_request_has_its_time_and_is_never_shed(left_under):
    ask = left_under(Rule("all", deadline=1), exempt=["/healthz"])
    found = [ask(headers, "/healthz") for headers in ({}, {OURS: "5000"}, {OURS: "0"})]
    assert found == [None, 5, 0]


def test_disabled_guard_has_no_deadlines(left_under):
    assert left_under(Rule("all", deadline=1), enabled=False)({OURS: "0"}) is None


def test_deadline_can_be_published_and_withdrawn(left_under):
    ask = left_under(Rule("all", rate="9/day"))
    ask.guard.publish(
        '[[rules]]\nname = "all"\ndeadline = "4s"\n'
        '[[rules]]\nname = "new"\npath = "/new"\ndeadline = 0.5'
    )
    assert [ask(), ask(target="/new")] == [4, 0.5]
    ask.guard.publish(None)
    assert ask(target="/new") is None


def test_token_that_would_come_after_the_deadline_is_not_waited_for(serve):
    client = serve(Rule("all", rate="1/hour", wait="2h"))
    assert client.statuses(2, headers={OURS: "3599000"}) == [200, 429]


def test_wait_for_a_slot_ends_at_the_deadline(serve, clock):
    client = serve(Rule("all", concurrency=1, wait="1h"))
    client.start().admitted()
    waiter = client.start(headers={OURS: "5000"})
    wait_until(lambda: client.guard.stats()["slots"]["rules"]["all"]["waiting"])
    clock.advance(5)
    assert waiter.answer.result(20).status == 503


def test_keys_own_excess_is_a_429_and_a_full_rule_a_503(serve):
    refusals = []
    rule = Rule("all", rate="9/day", concurrency=2, concurrency_per_key=1)
    client = serve(rule, on_refusal=lambda _, it: refusals.append((type(it).__name__, it.cause)))
    client.start().admitted()
    own = client.get()
    assert (own.status, own.headers["Retry-After"]) == (429, "1")
    assert own.json["detail"] == "This client has too many requests in flight."
    assert own.headers["RateLimit"].startswith('"all";a=8;')
    client.start(peer="203.0.113.2").admitted()
    assert client.get(peer="203.0.113.3").status == 503
    assert refusals == [("Overloaded", "slot")] * 2


@pytest.mark.parametrize("value", [0, -1, "2 days", "soon", True])
def test_bad_deadline_is_named(value):
    with pytest.raises(ConfigError, match='rule "all": deadline '):
        Rule("all", deadline=value)


def test_released_worker_and_command_accept_a_rule_with_only_a_deadline(released, make_guard):
    released.run("guard = Guard('test', max_keys=1000)")
    guard = make_guard(Rule("own", deadline=1), clock=None)
    guard.publish(
        '[[rules]]\nname = "new"\npath = "/new"\ndeadline = 1\n'
        '[[rules]]\nname = "login"\npath = "/login"\nrate = "1/day"\ndeadline = 1'
    )
    assert released.eval("[rule.name for rule in guard.rules]") == ["login"]
    released.run("from pyguard.cli import main; assert main(['rules', 'show']) == 0")
    assert b'"priority": "normal"' in zlib.decompress(
        guard._parts.publisher.control.read_manifest()[1]
    )
    assert guard._parts.manifest.read()["arguments"]["rules"][0]["priority"] is None
