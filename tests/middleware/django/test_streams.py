"""Reading a stream's first chunk ahead changes nothing else about it."""

import asyncio
import contextvars
import queue
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_finished
from django.http import StreamingHttpResponse
from django.test import Client
from django.utils import translation
from django.utils.decorators import async_only_middleware

from pyguard import RateLimited, Rule
from tests.middleware.django import django_project
from tests.middleware.django.django_project import OURS, inside_only, leave
from tests.support.clients import Connection, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

configure, connect = django_project.configure, django_project.connect
pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")

SLOT = Rule("slot", concurrency=1)


@async_only_middleware
def async_only(get_response):
    async def call(request):
        return await get_response(request)

    return call


NEIGHBOURS = [[], [f"{django_project.__name__}.sync_only"], [f"{__name__}.async_only"]]


class Closing(StreamingHttpResponse):
    """As a response that deletes its temporary file."""

    def __init__(self, chunks, steps):
        super().__init__(chunks)
        self.steps = steps

    def close(self):
        self.steps.append("closed")
        super().close()


def slots_in_use(guard):
    return guard.stats()["slots"]["rules"]["slot"]["in_use"]


@inside_only
@pytest.mark.parametrize("middleware", NEIGHBOURS, ids=["alone", "sync", "async"])
def test_sync_stream_keeps_its_context_and_thread(connect, middleware):
    span = contextvars.ContextVar("span")

    def chunks():
        token, thread = span.set(b"span"), threading.get_ident()
        with translation.override("de"):
            yield b"the "
            yield translation.get_language().encode()
        yield span.get()
        span.reset(token)
        assert threading.get_ident() == thread

    get = connect(lambda request: StreamingHttpResponse(chunks()), middleware=middleware)
    assert get().body == b"the despan"


@inside_only
def test_async_stream_queries_in_the_thread_of_its_view(connect):
    threads = set()

    async def chunks():
        for chunk in (b"a", b"b"):
            threads.add(await sync_to_async(threading.get_ident)())
            yield chunk

    def view(request):
        threads.add(threading.get_ident())
        return StreamingHttpResponse(chunks())

    assert connect(view)().body == b"ab"
    assert len(threads) == 1


@pytest.mark.parametrize("is_first", [False, True])
@in_loop
async def test_stream_may_say_goodbye_when_its_client_leaves(configure, make_guard, is_first):
    steps = []

    async def events():
        try:
            if not is_first:
                yield b"hello"
            steps.append("silent")
            await asyncio.Event().wait()
        finally:
            yield b"goodbye"

    guard = make_guard(SLOT)
    configure(lambda _: StreamingHttpResponse(events()), MIDDLEWARE=[OURS], PYGUARD=guard)
    connection = Connection()
    task = asyncio.create_task(connection.run(ASGIHandler(), make_scope()))
    await wait_until_async(lambda: steps)
    leaving = asyncio.create_task(leave(connection, task))
    await wait_until_async(leaving.done)
    assert not slots_in_use(guard)


@pytest.mark.parametrize("is_async", [False, True])
@in_loop
async def test_response_is_closed_if_its_client_leaves_before_the_first_chunk(
    configure, make_guard, is_async
):
    steps, may_speak = [], threading.Event()

    def chunks():
        steps.append("begun")
        may_speak.wait(30)
        yield b"late"

    async def chunks_async():
        steps.append("begun")
        yield await asyncio.Event().wait()

    guard, make = make_guard(SLOT), chunks_async if is_async else chunks
    configure(lambda _: Closing(make(), steps), MIDDLEWARE=[OURS], PYGUARD=guard)
    connection = Connection()
    task = asyncio.create_task(connection.run(ASGIHandler(), make_scope()))
    await wait_until_async(lambda: steps)
    leaving = asyncio.create_task(leave(connection, task))
    for _ in range(20):  # the turns that the cancellation takes to arrive
        await asyncio.sleep(0)
    may_speak.set()
    await leaving
    assert steps == ["begun", "closed"]
    await wait_until_async(lambda: not slots_in_use(guard))


@inside_only
def test_refused_stream_is_closed_and_its_request_finishes_once(connect):
    steps = []

    def chunks():
        yield from ()
        raise RateLimited(retry_after=7)

    def finished(**_):
        steps.append("finished")

    request_finished.connect(finished)  # weakly
    assert connect(lambda _: Closing(chunks(), steps))().status == 429
    assert steps == ["closed", "finished"]


def test_test_client_can_subscribe_before_the_first_event(configure, make_guard):
    news = queue.SimpleQueue()

    def events():
        with suppress(queue.Empty):
            yield news.get(block=False)

    def view(request):
        return StreamingHttpResponse(events(), content_type="text/event-stream")

    configure(view, MIDDLEWARE=[OURS], PYGUARD=make_guard())
    response = Client().get("/")
    news.put(b"data: 1\n\n")
    assert list(response) == [b"data: 1\n\n"]


def test_test_client_reads_an_async_stream_beside_async_middleware(configure, make_guard):
    async def chunks():
        yield b"a"
        yield b"b"

    middleware = [OURS, f"{__name__}.async_only"]
    configure(
        lambda _: StreamingHttpResponse(chunks()), MIDDLEWARE=middleware, PYGUARD=make_guard()
    )
    assert list(Client().get("/")) == [b"a", b"b"]
