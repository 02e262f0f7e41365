"""What one limit by address adds to a whole request in each framework, beside its usual limiter.

The differences are a hundredth of the requests that they are taken from. So a framework's apps
take turns, in short batches, and the fastest batch of each counts.
"""

import asyncio

import django
import flask
import flask_limiter
import pytest
import slowapi
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django_ratelimit.decorators import ratelimit
from fastapi import Depends, FastAPI, Request, Response
from flask_limiter.util import get_remote_address
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address as slowapi_address
from starlette.requests import HTTPConnection
from werkzeug.test import create_environ

from benchmarks.report import Added, Row, at_least
from pyguard import Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware import django as for_django
from pyguard.middleware import fastapi as for_fastapi
from pyguard.middleware.flask import FlaskGuard

ADDRESS = "203.0.113.7"
LOOSE = "3600000000/hour"
HEADERS = {"Host": "localhost", "User-Agent": "bench", "Accept": "*/*"}
BATCH = 50


def row(framework, ours, peer, theirs, target=None):
    return Row(
        f"{framework}, {ours}, against {peer}'s {theirs}",
        Added(f"{framework}: {ours}", f"{framework}: bare"),
        Added(f"{framework}: peer's {theirs}", f"{framework}: bare"),
        target and at_least(target),
    )


ROWS = [
    row("Flask", "path rule", "Flask-Limiter", "default limit", 30),
    row("Flask", "decorator", "Flask-Limiter", "decorator", 8),
    row("Django", "path rule", "django-ratelimit", "decorator", 30),
    row("Django", "decorator", "django-ratelimit", "decorator", 8),
    row("FastAPI", "path rule", "slowapi", "default limit", 30),
    row("FastAPI", "dependency", "slowapi", "decorator", 8),
    row("FastAPI", "empty dependency", "slowapi", "decorator"),
]


def flask_app(kind, make_guard):
    app, view = flask.Flask(__name__), lambda: "ok"
    if kind == "path rule":
        FlaskGuard(make_guard(Rule("address", path="/scan", rate=LOOSE)), app)
    elif kind == "decorator":
        view = FlaskGuard(make_guard(), app).limit(LOOSE)(view)
    elif kind != "bare":
        defaults = [LOOSE] if kind == "peer's default limit" else []
        app.limiter = flask_limiter.Limiter(  # the app's hooks refer to it only weakly
            get_remote_address,
            app=app,
            default_limits=defaults,
            storage_uri="memory://",
            headers_enabled=True,
        )
        view = view if defaults else app.limiter.limit(LOOSE)(view)
    app.add_url_rule("/scan", "scan", view)
    return wsgi_caller(app, "/scan")


def django_view(request):
    return HttpResponse("ok")


urlpatterns = [path("scan", django_view)]


def django_app(kind, make_guard):
    if not settings.configured:
        settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__)
        django.setup()
    view, ours = django_view, {}
    if kind in ("path rule", "decorator"):
        rules = [Rule("address", path="/scan", rate=LOOSE)] if kind == "path rule" else []
        middleware = ["pyguard.middleware.django.GuardMiddleware"]
        ours = {"PYGUARD": make_guard(*rules), "MIDDLEWARE": middleware}
        view = view if rules else for_django.limit(LOOSE)(view)
    elif kind != "bare":
        view = ratelimit(key="ip", rate="3600000000/h")(view)
    with override_settings(**ours):
        call = wsgi_caller(WSGIHandler(), "/scan")

    def route_and_call(times):
        urlpatterns[0].callback = view
        return call(times)

    return route_and_call


def fastapi_app(kind, make_guard):
    async def view(request: Request):
        return Response("ok")

    async def nothing(connection: HTTPConnection):
        pass

    app, dependencies = FastAPI(), []
    if kind == "path rule":
        guard = make_guard(Rule("address", path="/scan", rate=LOOSE))
        app.add_middleware(ASGIMiddleware, guard=guard)
    elif kind == "dependency":
        app.add_middleware(ASGIMiddleware, guard=(guard := make_guard()))
        dependencies = [Depends(for_fastapi.limit(guard, LOOSE))]
    elif kind == "empty dependency":
        dependencies = [Depends(nothing)]
    elif kind != "bare":
        defaults = [LOOSE] if kind == "peer's default limit" else []
        key = slowapi_address
        app.state.limiter = slowapi.Limiter(key, default_limits=defaults, headers_enabled=True)
        if defaults:
            app.add_middleware(SlowAPIASGIMiddleware)  # the faster of its two
        else:
            view = app.state.limiter.limit(LOOSE)(view)
    app.get("/scan", dependencies=dependencies)(view)
    return asgi_caller(app, "/scan")


def wsgi_caller(app, target):
    """A function that makes some requests, and returns the last one's status and headers."""
    environ = create_environ(target, headers=HEADERS, environ_base={"REMOTE_ADDR": ADDRESS})
    started = []

    def start_response(status, headers):
        started[:] = status, headers

    def call(times):
        for _ in range(times):
            body = app(environ.copy(), start_response)
            b"".join(body)
            body.close()
        return int(started[0][:3]), started[1]

    return call


def asgi_caller(app, target):
    headers = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "GET", "path": target, "query_string": b""}
    scope |= {"client": (ADDRESS, 50000), "headers": headers}
    sent = {}

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent[message["type"]] = message

    async def call(times):
        for _ in range(times):
            await app(scope.copy(), receive, send)
        return sent["http.response.start"]["status"], sent["http.response.start"]["headers"]

    return lambda times: asyncio.run(call(times))


COMMON = ["bare", "path rule", "peer's decorator"]
FRAMEWORKS = {
    "Flask": (flask_app, [*COMMON, "decorator", "peer's default limit"]),
    "Django": (django_app, [*COMMON, "decorator"]),
    "FastAPI": (fastapi_app, [*COMMON, "dependency", "empty dependency", "peer's default limit"]),
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_added_cost(time_in_turns, make_guard, framework):
    make, kinds = FRAMEWORKS[framework]
    calls = {kind: make(kind, make_guard) for kind in kinds}
    for kind, call in calls.items():
        status, headers = call(BATCH)
        # django-ratelimit sends none.
        is_silent = kind in ("bare", "empty dependency") or (framework, kind[:4]) == (
            "Django",
            "peer",
        )
        assert (status, "ratelimit" in str(headers).lower()) == (200, not is_silent), kind
    time_in_turns({f"{framework}: {kind}": call for kind, call in calls.items()}, batch=BATCH)
