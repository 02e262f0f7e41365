"""A service that refuses /closed, with time limits that a busy machine cannot affect.

gunicorn is made to wait an hour for a stalled client, so a worker that one holds never answers
again. DRAIN_SECONDS is how long pyguard waits for an upload, if it is set.
"""

import os
from pathlib import Path

import gunicorn.util
import gunicorn.workers.gthread

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware._core import drain, drain_asgi

HOUR = 3600

gunicorn.util.close_graceful.__defaults__ = (HOUR, *gunicorn.util.close_graceful.__defaults__[1:])
gunicorn.workers.gthread.DEFAULT_WORKER_DATA_TIMEOUT = HOUR
if seconds := os.environ.get("DRAIN_SECONDS"):
    drain._MAX_SECONDS = drain._MAX_ASYNC_SECONDS = drain_asgi._MAX_SECONDS = float(seconds)

guard = Guard("uploads", [Rule("closed", path="/closed", rate="0/day")], max_keys=1000)


def _view(path):
    if path == "/inner":
        Path("inner.entered").touch()


def _wsgi(environ, start_response):
    _view(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", "0")])
    return [b""]


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        _view(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})


wsgi = WSGIMiddleware(_wsgi, guard)
asgi = ASGIMiddleware(_asgi, guard)
