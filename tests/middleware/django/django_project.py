"""Fixtures that serve some URL patterns, and the kinds of view that a decorator can go on."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import django
import pytest
from asgiref.sync import iscoroutinefunction
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import sync_and_async_middleware
from django.utils.functional import SimpleLazyObject
from django.views import View

from pyguard import Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.middleware.django import django_site
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

# isort: split
# These read the settings, which django_site has made.
from rest_framework.authentication import BaseAuthentication
from rest_framework.response import Response
from rest_framework.views import APIView

OURS = "pyguard.middleware.django.GuardMiddleware"
NOTHING = Rule("nothing", rate="0/day")
FRAGILE = Rule("route", breaker={"min_calls": 1})


def person(name):
    return SimpleNamespace(pk=name, is_authenticated=bool(name))


def middleware_of(change):
    """Middleware, for WSGI and ASGI alike, that calls ``change`` with each request."""

    @sync_and_async_middleware
    def middleware(get_response):
        def call(request):
            change(request)
            return get_response(request)

        async def call_async(request):
            return await call(request)

        return call_async if iscoroutinefunction(get_response) else call

    return middleware


@middleware_of
def authentication(request):
    """As Django's own: the user is loaded on demand, which an event loop must not do."""
    request.user = SimpleLazyObject(async_unsafe(lambda: person(request.headers.get("User"))))


def sync_only(get_response):
    """Under ASGI, Django runs this and all middleware above it in a thread."""
    return lambda request: get_response(request)


class Token(BaseAuthentication):
    def authenticate(self, request):
        return person(request.headers.get("Token")), None


def urlconf(*patterns):
    return type("Urls", (), {"urlpatterns": patterns})


@pytest.fixture
def configure():
    """Takes the view at "/", or a list of URL patterns."""
    with ExitStack() as stack:

        def configure(view=None, **settings):
            patterns = [path("", view)] if callable(view) else view or ()
            urls = urlconf(*django_site.urlpatterns, *patterns)
            stack.enter_context(override_settings(ROOT_URLCONF=urls, **settings))

        yield configure


@pytest.fixture(params=["wsgi", "asgi", "WSGIMiddleware", "ASGIMiddleware"])
def connect(request, configure, make_guard):
    """Serves views under each adapter, and returns a function that sends them a request."""

    def connect(view, *rules, guard=None, middleware=(), **settings):
        guard, outside = guard or make_guard(*rules), request.param.endswith("Middleware")
        inside = {} if outside else {"PYGUARD": guard}
        listed = [*[OURS] * len(inside), f"{__name__}.authentication", *middleware]
        configure(view, MIDDLEWARE=listed, **inside, **settings)
        if connect.is_asgi:
            site = ASGIMiddleware(ASGIHandler(), guard) if outside else ASGIHandler()
            return lambda *args, **more: asyncio.run(call_asgi(site, make_scope(*args, **more)))
        site = WSGIMiddleware(WSGIHandler(), guard) if outside else WSGIHandler()
        return lambda *args, **more: call_wsgi(site, make_environ(*args, **more))

    connect.is_asgi = request.param.lower().startswith("asgi")
    return connect


inside_only = pytest.mark.parametrize("connect", ["wsgi", "asgi"], indirect=True)


def statuses(get, *targets, **request):
    return [get(target, **request).status for target in targets]


def ok(request):
    return HttpResponse("ok")


async def ok_async(request):
    return HttpResponse("ok")


def page(is_async=False):
    def get(self, request):
        return HttpResponse("ok")

    async def get_async(self, request):
        return HttpResponse("ok")

    return type("Page", (View,), dict.fromkeys(["get", "post"], get_async if is_async else get))


def api(base=APIView):
    methods = dict.fromkeys(["get", "post"], lambda self, request: Response("ok"))
    return type("Api", (base,), {"authentication_classes": [Token], **methods})


def on_method(cls, decorator, name="get"):
    setattr(cls, name, decorator(getattr(cls, name)))
    return cls


async def leave(connection, task):
    """The client hangs up. Before 5.0 Django does not listen for that, but a server may cancel."""
    connection.incoming.put_nowait({"type": "http.disconnect"})
    if django.VERSION < (5, 0):
        task.cancel()
    await asyncio.wait([task])
