"""One small site in each framework. A site's maker takes a guard and a limit's settings.

``/limited/<id>`` has the limit, and ``/inside`` has none. Both call ``work`` and answer with its
result. The header ``User`` logs in. ``decorated`` is called just after the limit is on its view.
"""

import asyncio
import uuid
from contextlib import ExitStack
from functools import partial

import flask
import pytest
from fastapi import Depends, FastAPI
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.routing import Route

from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware import django as django_guard
from pyguard.middleware import fastapi as fastapi_guard
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.django import django_project
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

# isort: split
# These read the settings, which django_project has made.
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import JsonResponse
from django.test import override_settings
from django.urls import path
from ninja import NinjaAPI
from rest_framework.response import Response
from rest_framework.views import APIView


def wsgi_client(app):
    return lambda *args, **more: call_wsgi(app, make_environ(*args, **more))


def asgi_client(app):
    return lambda *args, **more: asyncio.run(call_asgi(app, make_scope(*args, **more)))


def flask_site(guard, settings, work, decorated, stack):
    app = flask.Flask(__name__)
    fg = FlaskGuard(guard, app, user=lambda: flask.request.headers.get("User"))
    app.add_url_rule("/limited/<id>", "limited", fg.limit(**settings)(lambda id: [work()]))
    decorated()
    app.add_url_rule("/inside", "inside", lambda: [work()])
    app.add_url_rule("/exempt", "exempt", fg.exempt(lambda: [work()]))
    return wsgi_client(app)


def fastapi_site(guard, settings, work, decorated, stack):
    def user(request: HTTPConnection):
        return request.headers.get("User")

    app = FastAPI()
    app.add_middleware(ASGIMiddleware, guard=guard)
    limit = fastapi_guard.limit(guard, user=user, **{"key": "ip"} | settings)
    app.get("/limited/{id}", dependencies=[Depends(limit)])(lambda: [work()])
    decorated()
    app.get("/inside")(lambda: [work()])
    return asgi_client(app)


def starlette_site(guard, settings, work, decorated, stack):
    async def inside(request):
        return JSONResponse([work()])

    async def limited(request):
        request.state.user = request.headers.get("User")
        await limit(request)
        return await inside(request)

    limit = fastapi_guard.limit(guard, **settings)
    decorated()
    routes = [Route("/limited/{id:int}", limited), Route("/inside", inside)]
    return asgi_client(ASGIMiddleware(Starlette(routes=routes), guard))


def plain_urls(route, decorate, work):
    return path(route, decorate(lambda request, **_: JsonResponse([work()], safe=False)))


class UserHeader:
    def authenticate(self, request):
        return django_project.person(request.headers.get("User")), None


def rest_urls(route, decorate, work):
    class Api(APIView):
        authentication_classes = (UserHeader,)

        def get(self, request, **_):
            return Response([work()])

    return path(route, decorate(Api).as_view())


def ninja_urls(route, decorate, work):
    def operation(request):
        return [work()]

    def with_id(request, id: str):
        return [work()]

    api = NinjaAPI(urls_namespace=uuid.uuid4().hex, docs_url=None, openapi_url=None)
    route = route.replace("<int:id>", "{id}")
    api.get(route)(decorate(with_id if "{" in route else operation))
    return path("", api.urls)


def django_site(urls, serving, guard, settings, work, decorated, stack):
    patterns = [urls("limited/<int:id>", django_guard.limit(**settings), work)]
    decorated()
    patterns += [urls("inside", lambda view: view, work), urls("exempt", django_guard.exempt, work)]
    inside = {} if serving == "outside" else {"PYGUARD": guard}
    middleware = [*[django_project.OURS] * len(inside), f"{django_project.__name__}.authentication"]
    root = django_project.urlconf(*patterns)
    stack.enter_context(override_settings(ROOT_URLCONF=root, MIDDLEWARE=middleware, **inside))
    if serving == "asgi":
        return asgi_client(ASGIHandler())
    return wsgi_client(WSGIHandler() if inside else WSGIMiddleware(WSGIHandler(), guard))


WITH_EXEMPT_VIEWS = {
    "flask": flask_site,
    "django": partial(django_site, plain_urls, "wsgi"),
    "django-asgi": partial(django_site, plain_urls, "asgi"),
    "rest-framework": partial(django_site, rest_urls, "wsgi"),
    "ninja": partial(django_site, ninja_urls, "wsgi"),
}
SITES = WITH_EXEMPT_VIEWS | {
    "django-in-middleware": partial(django_site, plain_urls, "outside"),
    "fastapi": fastapi_site,
    "starlette": starlette_site,
}


@pytest.fixture
def name():
    """A name of the test's own: a Django limit belongs to any guard, until it is collected."""
    return f"limit-{uuid.uuid4().hex}"


@pytest.fixture(params=SITES)
def site(request, name):
    with ExitStack() as stack:

        def site(guard, rate, work=lambda: None, decorated=lambda: None, **settings):
            settings = {"rate": rate, "name": name, **settings}
            return SITES[request.param](guard, settings, work, decorated, stack)

        yield site
