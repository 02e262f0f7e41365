"""``time_left()`` in Django's streams, files and exempt views."""

import io
from wsgiref.util import FileWrapper

import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path

from pyguard import Rule, time_left
from pyguard.middleware.django import exempt
from tests.middleware.core.sites import asgi_client, wsgi_client
from tests.middleware.django.django_project import OURS, urlconf
from tests.support.clients import make_environ

pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")


async def async_chunks():
    for _ in "ab":
        yield f"{time_left()} "


@pytest.fixture(autouse=True)
def _project(make_guard):
    root = urlconf(
        path("sync", lambda _: StreamingHttpResponse(f"{time_left()} " for _ in "ab")),
        path("async", lambda _: StreamingHttpResponse(async_chunks())),
        path("file", lambda _: FileResponse(io.BytesIO(b"a"))),
        path("exempt", exempt(lambda _: HttpResponse(f"{time_left()} " * 2))),
    )
    guard = make_guard(Rule("all", deadline=2))
    with override_settings(ROOT_URLCONF=root, MIDDLEWARE=[OURS], PYGUARD=guard):
        yield


@pytest.mark.parametrize(("target", "left"), [("/sync", 2), ("/async", 2), ("/exempt", 5)])
@pytest.mark.parametrize("serving", ["wsgi", "asgi"])
def test_it_lasts_to_the_last_chunk(serving, target, left):
    get = wsgi_client(WSGIHandler()) if serving == "wsgi" else asgi_client(ASGIHandler())
    answer = get(target, headers={"X-Request-Timeout-Ms": "5000"})
    assert (list(map(float, answer.body.split())), time_left()) == ([left] * 2, None)


def test_thread_is_free_of_it_while_the_server_sends_a_file():
    environ = make_environ("/file") | {"wsgi.file_wrapper": FileWrapper}
    sending = WSGIHandler()(environ, lambda *_: None)
    left = time_left()
    sending.close()
    assert (type(sending), left) == (FileWrapper, None)
