"""One limit by address in a FastAPI app, beside slowapi."""

import logging

import slowapi
from fastapi import Depends, FastAPI, Request, Response
from slowapi.errors import RateLimitExceeded
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address
from starlette.requests import HTTPConnection

from benchmarks.callers import TIGHT, USUAL, asgi_caller, refusal_row, row, time_apps
from pyguard import Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import limit

ROWS = [
    row("FastAPI", "path rule", "slowapi", "default limit", 25),
    row("FastAPI", "decorator", "slowapi", "decorator", 8),
    row("FastAPI", "dependency", "slowapi", "decorator"),
    row("FastAPI", "empty dependency", "slowapi", "decorator"),
    refusal_row("FastAPI", "429 of a path rule", "slowapi", "429 of a default limit"),
    refusal_row("FastAPI", "429 of a decorator", "slowapi", "429 of a decorator"),
]
SILENT = ["bare", "empty dependency"]
KINDS = [
    *SILENT,
    "path rule",
    "decorator",
    "dependency",
    "peer's default limit",
    "peer's decorator",
]
REFUSALS = {
    "429 of a path rule": "path rule",
    "429 of a decorator": "decorator",
    "peer's 429 of a default limit": "peer's default limit",
    "peer's 429 of a decorator": "peer's decorator",
}


def fastapi_app(kind, rate, make_guard):
    async def view(request: Request):
        return Response("ok")

    async def nothing(connection: HTTPConnection):
        pass

    app, dependencies, name = FastAPI(), [], kind.replace(" ", "-")
    if kind == "path rule":
        guard = make_guard(Rule("address", path="/scan", rate=rate), name=name)
        app.add_middleware(ASGIMiddleware, guard=guard)
    elif kind == "decorator":
        app.add_middleware(ASGIMiddleware, guard=(guard := make_guard(name=name)))
        view = limit(guard, rate)(view)
    elif kind == "dependency":
        app.add_middleware(ASGIMiddleware, guard=(guard := make_guard(name=name)))
        dependencies = [Depends(limit(guard, rate))]
    elif kind == "empty dependency":
        dependencies = [Depends(nothing)]
    elif kind != "bare":
        defaults = [rate] if kind == "peer's default limit" else []
        limiter = slowapi.Limiter(get_remote_address, default_limits=defaults, headers_enabled=True)
        app.state.limiter = limiter
        app.add_exception_handler(RateLimitExceeded, slowapi._rate_limit_exceeded_handler)
        if defaults:
            app.add_middleware(SlowAPIASGIMiddleware)  # the faster of its two
        else:
            view = limiter.limit(rate)(view)
    app.get("/scan", dependencies=dependencies)(view)
    return app


def test_added_cost(figures, make_guard):
    def make_caller(kind):
        return asgi_caller(fastapi_app(kind, USUAL, make_guard), "/scan")

    expected = {kind: (200, kind not in SILENT) for kind in KINDS}
    figures |= time_apps("FastAPI", make_caller, expected)


def test_refusal(figures, make_guard, monkeypatch):
    def make_caller(name):
        return asgi_caller(fastapi_app(REFUSALS[name], TIGHT, make_guard), "/scan")

    monkeypatch.setattr(logging.getLogger("slowapi"), "disabled", True)  # it logs each refusal
    figures |= time_apps("FastAPI", make_caller, dict.fromkeys(REFUSALS, (429, True)))
