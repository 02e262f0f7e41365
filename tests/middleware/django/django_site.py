"""A Django project in one module."""

import asyncio
import io

import django
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path, re_path

from pyguard import Overloaded

if not settings.configured:
    settings.configure(ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None, SECRET_KEY="test")
    django.setup()
settings.ROOT_URLCONF = __name__
settings.REST_FRAMEWORK = {"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []}


def refuse(request):
    raise Overloaded(retry_after=1)


async def refuse_async(request):
    refuse(request)


async def endless():
    while True:
        yield b"a"
        await asyncio.sleep(0)


def user(request, id):
    return HttpResponse(str(id))


urlpatterns = [
    path("ok", lambda request: HttpResponse("ok")),
    path("fail", lambda request: 1 / 0),
    path("refuse", refuse),
    path("refuse-async", refuse_async),
    path("stream", lambda request: StreamingHttpResponse(iter([b"a", b"b"]))),
    path("broken-stream", lambda request: StreamingHttpResponse(1 / n for n in (1, 0))),
    path("endless", lambda request: StreamingHttpResponse(endless())),
    path("file", lambda request: FileResponse(io.BytesIO(b"ab"))),
    path("upload", lambda request: HttpResponse(request.body)),
    path("users/<int:id>", user),
    re_path(r"^users/(?P<id>7)/?$", user),
    path("query", lambda request: HttpResponse(request.GET.get("k", ""))),
    path("cookie", lambda request: HttpResponse(request.COOKIES.get("k", ""))),
]


def make_site(guard, *, asgi=False):
    middleware = ["pyguard.middleware.django.GuardMiddleware"]
    with override_settings(PYGUARD=guard, MIDDLEWARE=middleware):
        return ASGIHandler() if asgi else WSGIHandler()
