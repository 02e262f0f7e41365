"""A real CORS preflight is free. A forged one that runs a view is not."""

import asyncio
from contextlib import closing

import flask
import pytest
from flask_cors import CORS, cross_origin
from hypothesis import given
from hypothesis import strategies as st
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from pyguard.testing import FakeClock
from tests.native.http.routed_site import routed_site, runs
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

ORIGIN = {"Origin": "https://app.example.test"}
ASKS = ORIGIN | {"Access-Control-Request-Method": "POST"}
PREFLIGHT = {"method": "OPTIONS", "headers": ASKS}
POST = {"method": "POST", "headers": ORIGIN}
TWO = Rule("two", rate="2/hour")

ANYONE = {"Access-Control-Allow-Origin": "*"}
CORS_HEADERS = ANYONE | {"Access-Control-Allow-Methods": "POST"}
EMPTY = {"Content-Type": "text/html", "Content-Length": "0"}
PAGE = {"Content-Type": "text/html", "Content-Length": "2"}
ROUTER, VIEW = (200, EMPTY | {"Allow": "POST"}), (200, PAGE)


def connect(protocol, guard):
    """Gives a function of the app's status and headers, and of the request."""

    def wsgi(environ, start_response):
        status, headers = environ["test.answer"]
        start_response(f"{status} Done", list(headers.items()))
        return []

    async def asgi(scope, receive, send):
        status, headers = scope["test.answer"]
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        await send({"type": "http.response.body"})

    def ask(answer, request):
        extra = {"test.answer": answer}
        if protocol == "wsgi":
            return call_wsgi(WSGIMiddleware(wsgi, guard), make_environ(**request) | extra)
        return asyncio.run(call_asgi(ASGIMiddleware(asgi, guard), make_scope(**request) | extra))

    return ask


@pytest.fixture(params=["wsgi", "asgi"])
def protocol(request):
    return request.param


@pytest.mark.parametrize(
    "answer",
    [
        ROUTER,
        (405, PAGE),
        (200, {"Allow": "POST", "Content-Type": "application/json"}),
        (204, ANYONE),
        (200, CORS_HEADERS),
        (200, CORS_HEADERS | EMPTY),
        (200, CORS_HEADERS | {"Content-Type": "text/plain"}),
    ],
)
def test_real_preflight_is_free_and_a_browser_can_read_the_refusal(make_guard, protocol, answer):
    ask = connect(protocol, make_guard(Rule("one", rate="1/minute; 5/day")))
    for status in (200, 429, 429):
        assert ask(answer, PREFLIGHT).status == answer[0]
        response = ask(VIEW, POST)
        assert response.status == status
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert "Retry-After" in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    "answer",
    [
        VIEW,
        (204, {}),
        (404, EMPTY | ANYONE),
        (200, PAGE | CORS_HEADERS),
        (200, {"Content-Type": "text/csv"} | CORS_HEADERS),
        (200, {"Content-Type": "text/plain"} | ANYONE),
        (401, {"Allow": "POST"}),
    ],
)
def test_forged_preflight_pays_in_full(make_guard, protocol, answer):
    ask = connect(protocol, make_guard(TWO))
    assert [ask(answer, PREFLIGHT).status for _ in range(5)] == [answer[0]] * 2 + [429] * 3
    assert ask(VIEW, POST).status == 429


def test_client_with_no_tokens_can_forge_one_preflight_a_period(make_guard, clock, protocol):
    ask = connect(protocol, make_guard(Rule("ten", rate="10/hour")))
    served = []
    for _ in range(20):
        while ask(VIEW, POST).status == 200:
            pass
        served += [ask(VIEW, PREFLIGHT).status for _ in range(3)]
        clock.advance("6m")
    assert served.count(200) == 2


@given(st.integers(1, 5), st.lists(st.sampled_from(["real", "forged", "post"]), max_size=25))
def test_views_run_at_most_once_over_the_burst_and_never_under(burst, kinds):
    sent = {"real": (ROUTER, PREFLIGHT), "forged": (VIEW, PREFLIGHT), "post": (VIEW, POST)}
    with Guard("test", [Rule("r", rate=f"{burst}/day")], clock=FakeClock(), max_keys=100) as guard:
        ask = connect("wsgi", guard)
        answers = [(kind, ask(*sent[kind]).status) for kind in kinds]
    tried = [status for kind, status in answers if kind != "real"]
    assert min(burst, len(tried)) <= tried.count(200) <= burst + 1


def test_real_preflights_are_bounded_too(make_guard, protocol):
    ask = connect(protocol, make_guard(Rule("all", rate="1/day")))
    assert [ask(ROUTER, PREFLIGHT).status for _ in range(101)] == [200] * 100 + [429]
    assert ask(VIEW, POST).status == 200


@pytest.fixture
def make_host(make_guard, redis_server, tmp_path_factory):
    options = {"redis": redis_server.url, "redis_timeout": 20, "clock": None}
    return lambda *rules: make_guard(*rules, state_dir=tmp_path_factory.mktemp("host"), **options)


def test_redis_has_the_tokens_of_a_forged_preflight_only(make_host, protocol):
    here, there = (connect(protocol, make_host(Rule("r", rate="4/day"))) for _ in range(2))
    assert [here(answer, PREFLIGHT).status for answer in [ROUTER] * 5 + [VIEW] * 2] == [200] * 7
    assert here(VIEW, POST).status == 200  # Redis answers a host's calls in order
    assert [there(VIEW, POST).status for _ in range(2)] == [200, 429]
    assert [there(ROUTER, PREFLIGHT).status for _ in range(2)] == [200, 200]
    assert [there(VIEW, PREFLIGHT).status for _ in range(3)] == [200, 429, 429]
    assert [here(VIEW, PREFLIGHT).status for _ in range(3)] == [200, 429, 429]


def test_preflights_of_one_page_do_not_block_each_other_under_redis(make_host):
    """They have no API key, so they get the lowest plan."""
    plans = {"paid": "1000/hour", None: "2/hour"}
    rule = Rule("plan", key="header:Key", rate=lambda request: plans[request.headers.get("Key")])
    layer = CORSMiddleware(PlainTextResponse("done"), ["*"], ["POST"])
    app = ASGIMiddleware(layer, make_host(rule))

    async def fetch():
        requests = [PREFLIGHT, {"method": "POST", "headers": ORIGIN | {"Key": "paid"}}]
        return [(await call_asgi(app, make_scope(**each))).status for each in requests]

    async def load_page():
        return await asyncio.gather(*[fetch() for _ in range(20)])

    assert asyncio.run(load_page()) == [[200, 200]] * 20


def test_rule_that_names_options_is_still_charged_in_redis(make_host):
    rules = [TWO, Rule("options", rate="1/day", methods="OPTIONS")]
    hosts = [connect("wsgi", make_host(*rules)) for _ in range(2)]
    assert [ask(ROUTER, PREFLIGHT).status for ask in hosts] == [200, 429]


def test_slot_is_free_before_the_browser_has_the_answer(make_guard):
    guard = make_guard(Rule("one", concurrency_per_key=1))

    def router(environ, start_response):
        start_response("200 OK", [("Allow", "POST")])
        yield b""

    with closing(WSGIMiddleware(router, guard)(make_environ(**PREFLIGHT), lambda *_: None)) as body:
        next(iter(body))
        assert connect("wsgi", guard)(VIEW, POST).status == 200


@pytest.mark.parametrize(("slots", "status"), [("concurrency", 503), ("concurrency_per_key", 429)])
@pytest.mark.parametrize("rate", [None, "9/second; 99/day"])
def test_preflight_takes_a_slot(serve, slots, status, rate):
    client = serve(Rule("one", rate=rate, **{slots: 1}))
    call = client.start(**PREFLIGHT).admitted()
    assert [client.get().status, client.get(**PREFLIGHT).status] == [status] * 2
    assert [call.finish().status, client.get().status] == [200, 200]


def test_preflight_passes_an_open_breaker_and_does_not_count_for_one(serve):
    client = serve(Rule("route", breaker={"min_calls": 1}))
    assert client.statuses(3, outcome=500, **PREFLIGHT) == [500] * 3
    assert [client.get(outcome=500).status, client.get().status] == [500, 503]
    assert client.get(**PREFLIGHT).status == 200


@pytest.mark.parametrize(
    ("methods", "method", "headers"),
    [
        (None, "OPTIONS", {}),
        (None, "POST", ASKS),
        (None, "OPTIONS", ASKS | {"Content-Length": "9"}),
        (None, "OPTIONS", ASKS | {"Transfer-Encoding": "chunked"}),
        (None, "OPTIONS", ASKS | {"X-HTTP-Method-Override": "POST"}),
        ("OPTIONS", "OPTIONS", ASKS),
    ],
)
def test_only_a_preflight_is_free_and_a_rule_can_name_it(
    make_guard, protocol, methods, method, headers
):
    ask = connect(protocol, make_guard(Rule("one", rate="1/day", methods=methods)))
    request = {"method": method, "headers": headers}
    assert [ask(ROUTER, request).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("origin", "status"), [(ORIGIN["Origin"], 200), ("https://b.test", 400)])
def test_starlettes_cors_layer_answers_for_free(make_guard, origin, status):
    layer = CORSMiddleware(PlainTextResponse("done"), [origin], ["POST"])
    app = ASGIMiddleware(layer, make_guard(TWO))
    requests = [PREFLIGHT] * 3 + [POST] * 3 + [PREFLIGHT]
    statuses = [asyncio.run(call_asgi(app, make_scope(**each))).status for each in requests]
    assert statuses == [status] * 3 + [200, 200, 429, status]


@pytest.mark.parametrize("posts", [0, 2])
@pytest.mark.parametrize(("target", "rules"), [("/any", [TWO]), ("/limited", [])])
def test_forged_preflights_run_a_django_view_within_its_limit(make_guard, target, rules, posts):
    with routed_site(make_guard(*rules)) as ask:
        statuses = [ask(target, **each).status for each in [POST] * posts + [PREFLIGHT] * 200]
    assert (len(runs), set(statuses[2:])) == (2, {429})


@pytest.mark.parametrize("target", ["/form", "/exports/"])
def test_djangos_classes_answer_for_free(make_guard, target):
    with routed_site(make_guard(TWO)) as ask:
        statuses = [ask(target, **each).status for each in [PREFLIGHT, POST] * 3]
    assert statuses == [200] * 5 + [429]


@pytest.mark.parametrize("posts", [0, 2])
@pytest.mark.parametrize("on_view", [False, True])
def test_flask_view_pays_though_its_answer_has_cors_headers(make_guard, on_view, posts):
    app, ran = flask.Flask(__name__), []
    CORS(app)
    limits = FlaskGuard(make_guard(*[] if on_view else [TWO]), app)

    def view():
        ran.append(flask.request.method)
        return "", 204

    app.route("/", methods=["POST", "OPTIONS"])(limits.limit("2/hour")(view) if on_view else view)
    for request in [POST] * posts + [PREFLIGHT] * 5:
        call_wsgi(app, make_environ(**request))
    assert len(ran) == 2


def test_flask_cors_decorator_answers_for_free(make_guard):
    app = flask.Flask(__name__)
    limits = FlaskGuard(make_guard(TWO), app)
    app.post("/")(limits.limit("2/hour")(cross_origin()(lambda: "done")))
    statuses = [call_wsgi(app, make_environ(**each)).status for each in [PREFLIGHT, POST] * 3]
    assert statuses == [200] * 5 + [429]
