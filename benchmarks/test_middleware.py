"""The middlewares with no framework: what one rule by address adds, and what a refusal costs."""

import asyncio
import itertools

import pytest
from werkzeug.test import Client, create_environ

from benchmarks.callers import HEADERS, LOOSE, TIGHT
from benchmarks.report import Added, Row, at_most
from pyguard import Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

ROWS = [
    Row("Added by WSGIMiddleware", Added("WSGIMiddleware", "WSGI")),
    Row("Adding two fixed headers in Python, and nothing else", Added("WSGI relay", "WSGI")),
    Row(
        "One path rule, against 200",
        Added("1 rule", "WSGI"),
        Added("200 rules", "WSGI"),
        at_most(2),
    ),
    Row("Added by ASGIMiddleware", Added("ASGIMiddleware", "ASGI")),
    Row("A whole 429 from WSGIMiddleware", "WSGI 429"),
    Row("A whole 429 from ASGIMiddleware", "ASGI 429"),
]

ADDRESS = "203.0.113.7"
PATH = "/api/v1/scan"
OTHERS = [f"/api/v{number % 3}/thing{number}/<id>" for number in range(199)]


def wsgi_app(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", "2")])
    return [b"ok"]


def in_rotation(guard, environs):
    """Returns ``call(times)``, which sends that many of these requests through the guard."""
    app, requests = WSGIMiddleware(wsgi_app, guard), itertools.cycle(environs)

    def call(times):
        for environ in itertools.islice(requests, times):
            b"".join(app(environ.copy(), lambda status, headers: None))

    return call


def relay(environ, start_response):
    """The least that any middleware which adds headers must do."""

    def start(status, headers, exc_info=None):
        return start_response(status, [*headers, ("RateLimit-Policy", "a"), ("RateLimit", "b")])

    return wsgi_app(environ, start)


async def asgi_app(scope, receive, send):
    headers = [(b"content-type", b"text/plain"), (b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok"})


# Each is a function of `guard(rate, *paths)`; its status; and whether it sends rate-limit headers.
WSGI_APPS = {
    "WSGI": (lambda guard: wsgi_app, 200, False),
    "WSGI relay": (lambda guard: relay, 200, True),
    "1 rule": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE, PATH)), 200, True),
    "200 rules": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE, *OTHERS, PATH)), 200, True),
    "WSGIMiddleware": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE)), 200, True),
    "WSGI 429": (lambda guard: WSGIMiddleware(wsgi_app, guard(TIGHT)), 429, True),
}
ASGI_APPS = {
    "ASGI": (lambda guard: asgi_app, 200, False),
    "ASGIMiddleware": (lambda guard: ASGIMiddleware(asgi_app, guard(LOOSE)), 200, True),
    "ASGI 429": (lambda guard: ASGIMiddleware(asgi_app, guard(TIGHT)), 429, True),
}


@pytest.fixture
def guard(make_guard):
    def make(rate, *paths):
        rules = [Rule(f"path-{number}", path=path, rate=rate) for number, path in enumerate(paths)]
        return make_guard(*rules or [Rule("address", rate=rate)])

    return make


@pytest.mark.parametrize("name", WSGI_APPS)
def test_wsgi(time_statement, guard, name):
    make, status, has_headers = WSGI_APPS[name]
    app = make(guard)
    environ = create_environ(PATH, headers=HEADERS, environ_base={"REMOTE_ADDR": ADDRESS})
    time_statement(
        name,
        "b''.join(app(environ.copy(), start_response))",
        app=app,
        environ=environ,
        start_response=lambda status, headers: None,
    )
    response = Client(app).get(PATH, environ_base={"REMOTE_ADDR": ADDRESS})
    assert response.status_code == status
    assert ("ratelimit" in str(response.headers).lower()) == has_headers


@pytest.mark.parametrize("name", ASGI_APPS)
def test_asgi(time_statement, guard, name):
    make, status, has_headers = ASGI_APPS[name]
    headers = [(key.lower().encode(), value.encode()) for key, value in HEADERS.items()]
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b""}
    scope |= {"client": (ADDRESS, 50000), "headers": headers}
    sent = {}

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent[message["type"]] = message

    async def time_on_a_loop():
        # Nothing here suspends, so one step runs a request to its end, and no turn is timed.
        statement = "next(app(scope.copy(), receive, send).__await__(), None)"
        time_statement(name, statement, app=make(guard), scope=scope, receive=receive, send=send)

    asyncio.run(time_on_a_loop())
    start = sent["http.response.start"]
    assert start["status"] == status
    assert (b"ratelimit" in dict(start["headers"])) == has_headers
    assert "http.response.body" in sent
