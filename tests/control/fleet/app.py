"""A service in a fleet. A path is /ACTION/BREAKER, and each answer is the worker's pid."""

import json
import os

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.control.fleet.hosts import calls

route = Rule("route", path="/route", breaker={"quorum": 1, "recovery": 3600})
guard = Guard("test", [route], **json.loads(os.environ["OPTIONS"]))
calls(guard.breaker("warm-up"), 1)  # before the fork, where the server loads the app first


def _view(path):
    _, action, name = [*path.split("/"), ""][:3]
    if action == "fail":
        calls(guard.breaker(name, recovery=3600), 20, fail=True)
    elif action == "force":
        assert guard.breaker(name).force("open")
    return str(os.getpid()).encode()


def _wsgi(environ, start_response):
    body = _view(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        body = _view(scope["path"])
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})


wsgi = WSGIMiddleware(_wsgi, guard)
asgi = ASGIMiddleware(_asgi, guard)
