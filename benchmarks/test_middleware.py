"""What one rule by address, with headers on, adds to a request; and what a refusal costs."""

import itertools

import pytest
from flask import Flask
from flask_limiter import Limiter
from flask_limiter.util import get_remote_address
from werkzeug.test import Client, create_environ

from benchmarks.report import Added, Row, at_least, at_most
from pyguard import Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

PEER = Added("Flask-Limiter", "Flask")
ROWS = [
    Row(
        "WSGIMiddleware's added cost, against Flask-Limiter",
        Added("WSGIMiddleware", "WSGI"),
        PEER,
        at_least(200),
    ),
    Row("Adding two fixed headers in Python, and nothing else", Added("WSGI relay", "WSGI")),
    Row(
        "One path rule, against 200",
        Added("1 rule", "WSGI"),
        Added("200 rules", "WSGI"),
        at_most(2),
    ),
    Row(
        "WSGIMiddleware around Flask, against Flask-Limiter", Added("Flask guarded", "Flask"), PEER
    ),
    Row(
        "ASGIMiddleware's added cost, against Flask-Limiter", Added("ASGIMiddleware", "ASGI"), PEER
    ),
    Row("A whole WSGI 429, against Flask-Limiter", "WSGI 429", "Flask-Limiter 429", at_least(50)),
    Row("A whole ASGI 429, against Flask-Limiter", "ASGI 429", "Flask-Limiter 429"),
]

ADDRESS = "203.0.113.7"
LOOSE, TIGHT = "3600000000/hour", "1/day"
PATH = "/api/v1/scan"
OTHERS = [f"/api/v{number % 3}/thing{number}/<id>" for number in range(199)]
HEADERS = {"Host": "localhost", "User-Agent": "bench", "Accept": "*/*"}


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


def flask_app(rate=None):
    app = Flask(__name__)
    app.add_url_rule(PATH, "index", lambda: "ok")
    if rate:
        # The app's hooks refer to the limiter only weakly.
        app.limiter = Limiter(
            get_remote_address,
            app=app,
            default_limits=[rate],
            storage_uri="memory://",
            headers_enabled=True,
        )
    return app


# Each is a function of `guard(rate, *paths)`; its status; and whether it sends rate-limit headers.
WSGI_APPS = {
    "WSGI": (lambda guard: wsgi_app, 200, False),
    "WSGI relay": (lambda guard: relay, 200, True),
    "1 rule": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE, PATH)), 200, True),
    "200 rules": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE, *OTHERS, PATH)), 200, True),
    "WSGIMiddleware": (lambda guard: WSGIMiddleware(wsgi_app, guard(LOOSE)), 200, True),
    "WSGI 429": (lambda guard: WSGIMiddleware(wsgi_app, guard(TIGHT)), 429, True),
    "Flask": (lambda guard: flask_app(), 200, False),
    "Flask guarded": (lambda guard: WSGIMiddleware(flask_app(), guard(LOOSE)), 200, True),
    "Flask-Limiter": (lambda guard: flask_app(LOOSE), 200, True),
    "Flask-Limiter 429": (lambda guard: flask_app(TIGHT), 429, True),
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

    # Nothing here suspends, so one step runs a request to its end with no event loop to time.
    statement = "next(app(scope.copy(), receive, send).__await__(), None)"
    time_statement(name, statement, app=make(guard), scope=scope, receive=receive, send=send)
    start = sent["http.response.start"]
    assert start["status"] == status
    assert (b"ratelimit" in dict(start["headers"])) == has_headers
    assert "http.response.body" in sent
