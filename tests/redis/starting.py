"""Apps for real servers to run, in which only start-up and requests for /inexact reach Redis."""

import os
import sys

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

guard = Guard(
    "starting",
    rules=[Rule("inexact", path="/inexact", rate="1000/day", exact=False)],
    redis=os.environ["REDIS_URL"],
    max_keys=1000,
)


def _wsgi_view(environ, start_response):
    start_response("200 OK", [("Content-Length", "0")])
    return []


async def _asgi_view(scope, receive, send):
    while scope["type"] == "lifespan":
        await send({"type": (await receive())["type"] + ".complete"})


def flask():
    from flask import Flask

    from pyguard.middleware.flask import FlaskGuard

    FlaskGuard(guard, app := Flask(__name__))
    return app


def django(kind="wsgi"):
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.core.wsgi import get_wsgi_application

    settings.configure(PYGUARD=guard, MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"])
    return get_wsgi_application() if kind == "wsgi" else get_asgi_application()


def _say_forked():
    print("own hook", os.getpid(), file=sys.stderr, flush=True)


if uwsgi := sys.modules.get("uwsgi"):
    uwsgi.post_fork_hook = _say_forked

APP = os.environ.get("APP", "wsgi")
app = {
    "wsgi": lambda: WSGIMiddleware(_wsgi_view, guard),
    "asgi": lambda: ASGIMiddleware(_asgi_view, guard),
    "flask": flask,
    "django": django,
    "django-asgi": lambda: django("asgi"),
}[APP]()
