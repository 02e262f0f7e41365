"""One site in each framework, with its instrumentation outside the guard and inside it.

A maker takes a guard, a tracer provider and an ``ExitStack``, and returns the app.
``/limited`` has a view limit, ``/inside`` raises a limiter's refusal, and ``/stream`` raises it
after its first chunk.
"""

from functools import partial

import fastapi
import flask
from fastapi.responses import StreamingResponse
from opentelemetry.instrumentation import asgi, wsgi
from opentelemetry.instrumentation.django import DjangoInstrumentor
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.flask import FlaskInstrumentor

from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware import django as django_guard
from pyguard.middleware import fastapi as fastapi_guard
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.django import django_project

# isort: split
# These read the settings, which django_project has made.
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path

KEY = "s3cret"
VIEW_LIMIT = {"rate": "0/day", "name": "traced-view", "key": "header:X-Api-Key"}


def refuse(guard):
    guard.limiter("sms", "0/day").acquire(KEY)


def chunks(guard):
    yield b"a"
    refuse(guard)


def in_order(is_outside, guard_it, instrument):
    """What is added last is outermost."""
    for step in (guard_it, instrument) if is_outside else (instrument, guard_it):
        step()


def flask_site(is_outside, guard, provider, stack, *, is_plain=False, **options):
    app, extension = flask.Flask(__name__), FlaskGuard(guard)

    def guard_it():
        if is_plain:
            app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
        else:
            extension.init_app(app)

    instrument = partial(FlaskInstrumentor.instrument_app, app, tracer_provider=provider, **options)
    in_order(is_outside, guard_it, instrument)
    app.add_url_rule("/", "index", lambda: "ok")
    app.add_url_rule("/limited", "limited", extension.limit(**VIEW_LIMIT)(lambda: "ok"))
    app.add_url_rule("/inside", "inside", lambda: refuse(guard))
    app.add_url_rule("/stream", "stream", lambda: chunks(guard))
    return app


def django_site(handler, is_outside, guard, provider, stack):
    async def async_chunks():
        for chunk in chunks(guard):
            yield chunk

    content = async_chunks if handler is ASGIHandler else partial(chunks, guard)
    urlconf = django_project.urlconf(
        path("", lambda request: HttpResponse("ok")),
        path("limited", django_guard.limit(**VIEW_LIMIT)(lambda request: HttpResponse("ok"))),
        path("inside", lambda request: refuse(guard)),
        path("stream", lambda request: StreamingHttpResponse(content())),
    )
    stack.enter_context(override_settings(ROOT_URLCONF=urlconf, PYGUARD=guard, MIDDLEWARE=[]))
    instrument = partial(DjangoInstrumentor().instrument, tracer_provider=provider)
    in_order(is_outside, lambda: settings.MIDDLEWARE.insert(0, django_project.OURS), instrument)
    stack.callback(DjangoInstrumentor().uninstrument)
    return handler()


def fastapi_app(guard, **options):
    app = fastapi.FastAPI(**options)
    limit = fastapi.Depends(fastapi_guard.limit(guard, **VIEW_LIMIT))
    app.get("/")(lambda: "ok")
    app.get("/limited", dependencies=[limit])(lambda: "ok")
    app.get("/inside")(lambda: refuse(guard))
    app.get("/stream")(lambda: StreamingResponse(chunks(guard)))
    return app


def fastapi_site(is_outside, guard, provider, stack, *, wraps=False):
    app = fastapi_app(guard)

    def instrument():
        FastAPIInstrumentor.instrument_app(app, tracer_provider=provider)
        stack.callback(FastAPIInstrumentor.uninstrument_app, app)

    if wraps:
        instrument()
        return ASGIMiddleware(app, guard)
    in_order(is_outside, partial(app.add_middleware, ASGIMiddleware, guard=guard), instrument)
    return app


def fastapi_own_site(guard, provider, stack):
    """With the telemetry that FastAPI has itself."""
    app = fastapi_app(guard, telemetry={"tracer_provider": provider})
    app.add_middleware(ASGIMiddleware, guard=guard)
    return app


def wsgi_site(is_outside, guard, provider, stack):
    def app(environ, start_response):
        if environ["PATH_INFO"] == "/inside":
            refuse(guard)
        start_response("200 OK", [])
        return chunks(guard) if environ["PATH_INFO"] == "/stream" else [b"ok"]

    instrumented = partial(wsgi.OpenTelemetryMiddleware, tracer_provider=provider)
    if is_outside:
        return instrumented(WSGIMiddleware(app, guard))
    return WSGIMiddleware(instrumented(app), guard)


def asgi_site(is_outside, guard, provider, stack):
    async def app(scope, receive, send):
        if scope["path"] == "/inside":
            refuse(guard)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for chunk in chunks(guard) if scope["path"] == "/stream" else ():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b"ok"})

    instrumented = partial(asgi.OpenTelemetryMiddleware, tracer_provider=provider)
    if is_outside:
        return instrumented(ASGIMiddleware(app, guard))
    return ASGIMiddleware(instrumented(app), guard)


_MAKERS = {
    "flask": flask_site,
    "flask-plain": partial(flask_site, is_plain=True),
    "django": partial(django_site, WSGIHandler),
    "django-asgi": partial(django_site, ASGIHandler),
    "fastapi": fastapi_site,
    "wsgi": wsgi_site,
    "asgi": asgi_site,
}
SITES = {
    f"{name}-traced-{'outside' if is_outside else 'inside'}": partial(maker, is_outside)
    for name, maker in _MAKERS.items()
    for is_outside in (True, False)
} | {"fastapi-wrapped": partial(fastapi_site, False, wraps=True), "fastapi-own": fastapi_own_site}
WITH_VIEWS = [name for name in SITES if not name.startswith(("wsgi", "asgi"))]


def is_asgi(name):
    return "asgi" in name or "fastapi" in name
