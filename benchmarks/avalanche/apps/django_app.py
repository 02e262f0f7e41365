"""The service in Django: a sync view under WSGI, and an async one under ASGI."""

import os
from typing import Any

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse
from django.urls import path

from pyguard.middleware import ASGIMiddleware

from .common import get_guard, is_guarded, setting, work, work_async

GUARD = "pyguard.middleware.django.GuardMiddleware"
IS_ASGI = setting("framework") == "django-asgi"


def read_body(request: HttpRequest) -> bool:
    """Whether it all came. Flask and FastAPI raise an error if not, and Django does not."""
    return len(request.body) == int(request.META.get("CONTENT_LENGTH") or 0)


def view(request: HttpRequest) -> HttpResponse:
    if not read_body(request):
        return HttpResponse(status=400)
    return HttpResponse(work(request.META.get("QUERY_STRING", "")))


async def async_view(request: HttpRequest) -> HttpResponse:
    if not read_body(request):
        return HttpResponse(status=400)
    return HttpResponse(await work_async(request.META["QUERY_STRING"]))


settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="avalanche",
    PYGUARD=get_guard() if setting("contender") == "pyguard" else None,
    MIDDLEWARE=[
        *[GUARD] * is_guarded("first"),
        "django.middleware.security.SecurityMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.clickjacking.XFrameOptionsMiddleware",
        *[GUARD] * is_guarded("last"),
    ],
)
urlpatterns = [
    path("work", async_view if IS_ASGI else view),
    path("ready", lambda _: HttpResponse(str(os.getpid()))),
]
app: Any = get_asgi_application() if IS_ASGI else get_wsgi_application()
if is_guarded("outside"):
    app = ASGIMiddleware(app, get_guard())
