import asyncio
import time

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.views import View

from pyguard.middleware.django import limit
from tests.middleware.conformance.service import LOGIN, REPORT, guard, is_released, quota

settings.configure(
    ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware", f"{__name__}.Authentication"],
    PYGUARD=guard,
    ROOT_URLCONF=__name__,
    SECRET_KEY="test",
)


class Authentication(MiddlewareMixin):
    def process_request(self, request):
        request.user = request.headers.get("User")


class Anything(View):
    def get(self, request, rest=""):
        return HttpResponse("ok")

    post = get


@limit(**LOGIN)
def login(request):
    return HttpResponse(status=200 if request.user else 401)


@limit(**REPORT)
def report(request):
    return HttpResponse("ok")


@limit(concurrency=1)
def stream(request):
    def chunks():
        yield b"first"
        while not is_released():
            time.sleep(0.005)
        yield b"last"

    async def async_chunks():
        yield b"first"
        while not is_released():
            await asyncio.sleep(0.005)
        yield b"last"

    return StreamingHttpResponse(async_chunks() if hasattr(request, "scope") else chunks())


def refuse(request):
    quota.acquire(wait=0)


def fail(request):
    raise KeyError


urlpatterns = [
    path("healthz", Anything.as_view()),
    path("open/<path:rest>", Anything.as_view()),
    *(path(view.__name__, view) for view in (login, report, stream, refuse, fail)),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
