"""A service that refuses /closed, with time limits that a busy machine cannot affect.

gunicorn is made to wait an hour for a stalled client, so a worker that one holds never answers
again. DRAIN_SECONDS is how long pyguard waits for an upload, if it is set.
"""

import os
from pathlib import Path

import django.conf
import django.core.wsgi
import django.urls
import flask
import gunicorn.util
import gunicorn.workers.gthread

from pyguard import Guard, RateLimited, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware._core import drain, drain_asgi
from pyguard.middleware.flask import FlaskGuard

HOUR = 3600

gunicorn.util.close_graceful.__defaults__ = (HOUR, *gunicorn.util.close_graceful.__defaults__[1:])
gunicorn.workers.gthread.DEFAULT_WORKER_DATA_TIMEOUT = HOUR
if seconds := os.environ.get("DRAIN_SECONDS"):
    drain._MAX_SECONDS = drain._QUIET_SECONDS = drain_asgi._MAX_SECONDS = float(seconds)

guard = Guard("uploads", [Rule("closed", path="/closed", rate="0/day")], max_keys=1000)


def _view(path):
    if path == "/view":
        _refuse()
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


def _refuse(*_):
    guard.limiter("view", "0/day").acquire("key")


def _flask(*, has_handler):
    app = flask.Flask(__name__)
    app.add_url_rule("/view", "view", _refuse, methods=["POST"])
    if has_handler:
        app.register_error_handler(RateLimited, lambda _: ("Slow down.", 429))
    return app


def _buffered(environ, start_response):
    """Middleware that closes the response before the server has sent any of it."""
    body = _bare(environ, lambda *args: start_response(*args))
    chunks = list(body)
    getattr(body, "close", list)()
    return chunks


def _closes_late(environ, start_response):
    """Middleware that closes each response only during the next request."""
    while _unclosed:
        getattr(_unclosed.pop(), "close", list)()
    _unclosed.append(_bare(environ, start_response))
    return list(_unclosed[0])


def wsgi(environ, start_response):
    return _APPS[environ.get("HTTP_X_APP", "bare")](environ, start_response)


urlpatterns = [django.urls.path("view", _refuse)]
django.conf.settings.configure(
    ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"],
    PYGUARD=guard,
    ROOT_URLCONF=__name__,
)
_bare = WSGIMiddleware(_wsgi, guard)
_unclosed = []
_APPS = {
    "bare": _bare,
    "buffered": _buffered,
    "django": django.core.wsgi.get_wsgi_application(),
    "flask": _flask(has_handler=False),
    "late": _closes_late,
    "handler": WSGIMiddleware(_flask(has_handler=True), guard),
}
FlaskGuard(guard).init_app(_APPS["flask"])
asgi = ASGIMiddleware(_asgi, guard)
