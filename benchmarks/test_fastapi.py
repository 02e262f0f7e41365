"""One limit by address in a FastAPI app, beside slowapi."""

import slowapi
from fastapi import Depends, FastAPI, Request, Response
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address as slowapi_address
from starlette.requests import HTTPConnection

from benchmarks.callers import BATCH, LOOSE, asgi_caller, row, warm_up
from pyguard import Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware import fastapi as for_fastapi

ROWS = [
    row("FastAPI", "path rule", "slowapi", "default limit", 25),
    row("FastAPI", "dependency", "slowapi", "decorator", 8),
    row("FastAPI", "empty dependency", "slowapi", "decorator"),
]
SILENT = ["bare", "empty dependency"]
KINDS = [*SILENT, "path rule", "dependency", "peer's default limit", "peer's decorator"]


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


def test_added_cost(time_in_turns, make_guard):
    calls = {kind: fastapi_app(kind, make_guard) for kind in KINDS}
    for kind, call in calls.items():
        assert warm_up(call) == (200, kind not in SILENT), kind
    time_in_turns({f"FastAPI: {kind}": call for kind, call in calls.items()}, batch=BATCH)
