"""A service whose answer is the client that the guard found."""

import gc
import json
import os

from asgiref.wsgi import WsgiToAsgi
from granian.utils.proxies import wrap_asgi_with_proxy_headers, wrap_wsgi_with_proxy_headers
from hypercorn.middleware import ProxyFixMiddleware
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.queues import hide_queue


def note_client(request):
    request.raw["test.client"] = str(request.client).encode()


def make_guard(name, trusted):
    rules = [
        Rule("note", rate="1/day", when=note_client),
        Rule("once", path="/once", rate="1/day"),
        Rule("fresh", path="/fresh", max_wait=30),
    ]
    options = {"trusted_proxies": trusted, "client_header": "X-Ip" if "named" in name else None}
    return hide_queue(Guard(name, rules, exempt=["192.0.2.0/24"], max_keys=1000, **options))


# X-Trust chooses the guard, so that one server serves each setting.
GUARDS = {
    name: make_guard(name, trusted) for name, trusted in json.loads(os.environ["TRUST"]).items()
}


def wsgi_view(environ, start_response):
    start_response("200 OK", [])
    return [environ.get("test.client", b"exempt")]


async def asgi_view(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": scope.get("test.client", b"exempt")})


WSGI = {name: WSGIMiddleware(wsgi_view, guard) for name, guard in GUARDS.items()}
ASGI = {name: ASGIMiddleware(asgi_view, guard) for name, guard in GUARDS.items()}


def wsgi(environ, start_response):
    return WSGI.get(environ.get("HTTP_X_TRUST"), wsgi_view)(environ, start_response)


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        name = dict(scope["headers"]).get(b"x-trust", b"").decode()
        await ASGI.get(name, asgi_view)(scope, receive, send)


async def frozen_asgi(scope, receive, send):
    gc.freeze()
    gc.unfreeze = gc.get_referrers = None  # either would stall a large app
    await asgi(scope, lambda: receive(), send)  # as a layer further out would hide the server's


async def threaded_asgi(scope, receive, send):
    """The guard runs in a thread with no event loop, as under Django's synchronous middleware."""
    if scope["type"] == "http":
        await WsgiToAsgi(wsgi)(scope, receive, send)


# The layer is the app's own, and the guard runs in another task.
layered_asgi = Starlette(
    routes=[Mount("", asgi)],
    middleware=[
        Middleware(ProxyHeadersMiddleware, trusted_hosts="*"),
        Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)),
    ],
)


if (layer := os.environ.get("LAYER")) == "granian":
    wrapped_asgi = wrap_asgi_with_proxy_headers(asgi, "*")
    wrapped_wsgi = wrap_wsgi_with_proxy_headers(wsgi, "*")
elif layer == "fix":
    wrapped_asgi, wrapped_wsgi = ProxyFixMiddleware(asgi), ProxyFix(wsgi)
