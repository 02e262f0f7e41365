"""A ``Refused`` gets its own answer, wherever in a Django project it is raised."""

import asyncio
import contextvars
import logging
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.signals import got_request_exception
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from pyguard import Overloaded, RateLimited, Rule
from pyguard.middleware import ASGIMiddleware
from tests.middleware.django import django_project
from tests.middleware.django.django_project import (
    FRAGILE,
    OURS,
    api,
    inside_only,
    middleware_of,
    statuses,
)
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

# isort: split
from channels.routing import ProtocolTypeRouter, URLRouter
from ninja import NinjaAPI
from rest_framework.response import Response

configure, connect = django_project.configure, django_project.connect
pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")


def refuse(*args):
    raise RateLimited(retry_after=7)


def refuse_through_an_sdk(*args):
    try:
        refuse()
    except RateLimited as refusal:
        raise ConnectionError("no connection") from refusal


def fail_after_a_fallback(*args):
    with suppress(RateLimited):
        refuse()
    raise KeyError


refusing = middleware_of(lambda request: request.path == "/" and refuse())
each_way = pytest.mark.parametrize("raises", [refuse, refuse_through_an_sdk])


def assert_refused(get, caplog, target="/"):
    """With the rule FRAGILE, whose breaker any failure would open."""
    answer = get(target)
    assert (answer.status, answer.headers["Retry-After"]) == (429, "7")
    assert answer.json["retry_after"] == 7
    assert answer.headers.getlist("Content-Length") in ([], [str(len(answer.body))])
    assert not [record for record in caplog.records if record.name == "django.request"]
    assert get("/ok").status == 200


def test_refusal_wrapped_in_an_sdks_error(connect, caplog):
    assert_refused(connect(refuse_through_an_sdk, FRAGILE), caplog)


@pytest.fixture
def tracked():
    """The requests that an error tracker would report."""
    requests = []

    def track(request, **_):
        requests.append(request)

    got_request_exception.connect(track)
    yield requests
    got_request_exception.disconnect(track)


@each_way
def test_refusal_in_a_view_reaches_no_error_tracker(connect, caplog, tracked, raises):
    assert_refused(connect(raises, FRAGILE), caplog)
    assert not tracked


def test_refusal_raised_by_later_middleware(connect, caplog):
    assert_refused(connect(None, FRAGILE, middleware=[f"{__name__}.refusing"]), caplog)


@inside_only
def test_refusal_that_django_lets_through_is_answered_at_every_request(connect, caplog):
    get = connect(
        None, FRAGILE, middleware=[f"{__name__}.refusing"], DEBUG_PROPAGATE_EXCEPTIONS=True
    )
    for _ in range(2):  # the first request takes another path
        assert_refused(get, caplog)


@each_way
@pytest.mark.parametrize("has_url_router", [False, True])
def test_refusal_under_channels_router(
    configure, make_guard, caplog, tracked, raises, has_url_router
):
    configure(raises, MIDDLEWARE=[])
    http = ASGIHandler()
    if has_url_router:  # it copies the scope
        http = URLRouter([path("", http), path("ok", http)])
    site = ASGIMiddleware(ProtocolTypeRouter({"http": http}), make_guard(FRAGILE))
    assert_refused(lambda target: asyncio.run(call_asgi(site, make_scope(target))), caplog)
    assert not tracked


def logged(response):
    logging.getLogger(__name__).exception("unhandled")
    return response


def rest_view(raises, status=500):
    view = api()
    view.get = raises
    view.get_exception_handler = lambda self: lambda *_: logged(Response(status=status))
    return view.as_view()


def ninja_urls(raises, status=500, **options):
    ninja = NinjaAPI(**options)
    ninja.get("")(lambda request: raises())
    if status:
        ninja.add_exception_handler(Exception, lambda *_: logged(HttpResponse(status=status)))
    return [path("", ninja.urls)]


@each_way
@pytest.mark.parametrize("make", [rest_view, ninja_urls])
def test_handler_of_all_errors_cannot_make_a_500_of_a_refusal(connect, caplog, make, raises):
    assert_refused(connect(make(raises), FRAGILE), caplog)


@pytest.mark.parametrize("debug", [False, True])
def test_refusal_under_ninjas_default_handler(connect, caplog, debug):
    assert_refused(connect(ninja_urls(refuse, None), FRAGILE, DEBUG=debug), caplog)


def test_refusal_in_ninjas_authentication(connect, caplog):
    assert_refused(connect(ninja_urls(dict, auth=refuse), FRAGILE), caplog)


@pytest.mark.parametrize("make", [rest_view, ninja_urls])
def test_handlers_own_answer_to_a_refusal_is_sent(connect, make):
    assert connect(make(refuse, 418))().status == 418


@pytest.mark.parametrize("make", [lambda view: view, rest_view, ninja_urls])
def test_failure_after_a_refusal_that_the_view_caught_is_a_500(connect, make):
    assert statuses(connect(make(fail_after_a_fallback), FRAGILE), "/", "/ok") == [500, 503]


def stream(before_first, *, is_async, **options):
    def chunks():
        before_first()
        yield from (b"a", b"b")

    async def chunks_async():
        await asyncio.sleep(0)
        for chunk in chunks():
            yield chunk

    make = chunks_async if is_async else chunks
    return lambda request: StreamingHttpResponse(make(), **options)


@each_way
@pytest.mark.parametrize("is_async", [False, True])
def test_refusal_before_a_streams_first_chunk(connect, caplog, raises, is_async):
    view = stream(raises, is_async=is_async, headers={"Content-Length": "2"})
    assert_refused(connect(view, FRAGILE, Rule("slot", concurrency=1)), caplog)


def test_streams_beside_sync_middleware(connect, caplog):
    async def chunks():
        for chunk in (b"a", b"b"):
            yield await sync_to_async(bytes)(chunk)

    urls = [
        path("", stream(refuse, is_async=False)),
        path("async", lambda request: StreamingHttpResponse(chunks())),
    ]
    get = connect(urls, middleware=[f"{django_project.__name__}.sync_only"])
    assert_refused(get, caplog)
    assert get("/async").body == b"ab"


@pytest.mark.parametrize("is_async", [False, True])
def test_stream_that_is_not_refused_arrives_complete(connect, is_async):
    assert connect(stream(dict, is_async=is_async))().body == b"ab"


@inside_only
@pytest.mark.parametrize("is_async", [False, True])
def test_other_error_before_a_streams_first_chunk_reaches_the_server(connect, is_async):
    get = connect(stream({}.popitem, is_async=is_async), FRAGILE)
    with pytest.raises(KeyError):
        get()
    assert get("/ok").status == 503


@in_loop
async def test_headers_of_a_silent_stream_are_sent_and_its_context_is_kept(configure, make_guard):
    may_speak, topic = asyncio.Event(), contextvars.ContextVar("topic")

    async def events():
        token = topic.set(b"news")
        await may_speak.wait()
        yield b"the "
        yield topic.get()
        topic.reset(token)

    configure(lambda _: StreamingHttpResponse(events()), MIDDLEWARE=[OURS], PYGUARD=make_guard())
    connection = Connection()
    task = asyncio.create_task(connection.run(ASGIHandler(), make_scope()))
    await wait_until_async(lambda: connection.sent)
    may_speak.set()
    assert (await task).response.body == b"the news"


@pytest.mark.parametrize("has_headers", [False, True])
@in_loop
async def test_silent_stream_is_closed_and_frees_its_slot_when_its_client_leaves(
    configure, make_guard, has_headers
):
    steps = []

    async def events():
        try:
            steps.append("begun")
            yield await asyncio.Event().wait()
        finally:
            steps.append("closed")

    guard = make_guard(Rule("slot", concurrency=1))
    configure(lambda _: StreamingHttpResponse(events()), MIDDLEWARE=[OURS], PYGUARD=guard)
    site, connection = ASGIHandler(), Connection()
    task = asyncio.create_task(connection.run(site, make_scope()))
    await wait_until_async(lambda: connection.sent if has_headers else steps)
    await django_project.leave(connection, task)
    await wait_until_async(lambda: "closed" in steps)
    await wait_until_async(lambda: not guard.stats()["slots"]["rules"]["slot"]["in_use"])


@inside_only
def test_refusal_after_the_first_chunk_cuts_the_stream_short(connect):
    def chunks():
        yield b"a"
        raise Overloaded

    get = connect(lambda request: StreamingHttpResponse(chunks()))
    with pytest.raises(Overloaded):
        get()
