"""One route with a breaker, in each framework. $APP says which one a server gets."""

import asyncio
import json
import os
import time

from pyguard import Guard, Rule

BREAKER = {"min_calls": 2, "recovery": "100ms", "concurrency": 10}
guard = Guard("routes", [Rule("route", path="/route/*", breaker=BREAKER)], max_keys=100)


def report():
    stats = guard.stats()
    return json.dumps(stats["breakers"]["route"] | stats["slots"]["breakers"]["route"])


def endless():
    while True:
        yield b"more"
        time.sleep(0.01)


async def endless_async(pause=0):
    await asyncio.sleep(pause)
    while True:
        yield b"more"
        await asyncio.sleep(0.01)


def make_flask():
    import flask

    from pyguard.middleware.flask import FlaskGuard

    app = flask.Flask("routes")
    app.add_url_rule("/healthz", "healthz", report)
    app.add_url_rule("/route/fail", "fail", lambda: ("", 500))
    app.add_url_rule("/route/hang", "hang", lambda: time.sleep(3600))
    app.add_url_rule("/route/endless", "endless", lambda: flask.Response(endless()))
    FlaskGuard(guard, app)
    return app


def make_starlette():
    from starlette.applications import Starlette
    from starlette.responses import Response, StreamingResponse
    from starlette.routing import Route

    from pyguard.middleware import ASGIMiddleware

    routes = [
        Route("/healthz", lambda _: Response(report())),
        Route("/route/fail", lambda _: Response(status_code=500)),
        Route("/route/hang-in-body", lambda _: StreamingResponse(endless_async(3600))),
        Route("/route/endless", lambda _: StreamingResponse(endless_async())),
    ]
    return ASGIMiddleware(Starlette(routes=routes), guard)


def configure_django(stream):
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    async def hang(_):
        await asyncio.sleep(3600)

    class Urls:
        urlpatterns = (
            path("healthz", lambda _: HttpResponse(report())),
            path("route/fail", lambda _: HttpResponse(status=500)),
            path("route/hang", lambda _: time.sleep(3600)),
            path("route/hang-async", hang),
            path("route/endless", lambda _: StreamingHttpResponse(stream())),
        )

    middleware = ["pyguard.middleware.django.GuardMiddleware"]
    settings.configure(ROOT_URLCONF=Urls, ALLOWED_HOSTS=["*"], PYGUARD=guard, MIDDLEWARE=middleware)


def make_django_wsgi():
    from django.core.wsgi import get_wsgi_application

    configure_django(endless)
    return get_wsgi_application()


def make_django_asgi():
    from django.core.asgi import get_asgi_application

    configure_django(endless_async)
    return get_asgi_application()


app = globals()["make_" + os.environ["APP"]]()
