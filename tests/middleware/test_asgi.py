"""The ASGI specification: HTTP, WebSockets and lifespan."""

import asyncio
import sys
from contextvars import ContextVar
from wsgiref.simple_server import demo_app

import anyio
import pytest
from asgiref.wsgi import WsgiToAsgi

from pyguard import Overloaded, Rule
from pyguard.middleware import ASGIMiddleware
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

SLOT = Rule("slot", concurrency=1)
FRAGILE = Rule("route", breaker={"min_calls": 1})
START = {"type": "http.response.start", "status": 200, "headers": []}
GONE = {"type": "http.disconnect"}
CONNECT = {"type": "websocket.connect"}
EVENTS = [(b"content-type", b"text/event-stream")]
on_either_loop = pytest.mark.parametrize("library", ["asyncio", "trio"])


def chunk(body=b"", more=False, kind="http.response.body"):
    return {"type": kind, "body": body, "more_body": more}


async def echo(scope, receive, send):
    await send(START)
    more = True
    while more:
        message = await receive()
        more = message.get("more_body", False)
        await send(chunk(message["body"], more))


async def is_free(guard):
    return (await call_asgi(ASGIMiddleware(echo, guard), make_scope())).status == 200


async def begin(app, connection):
    """Start a request, and let it run until it blocks."""
    task = asyncio.create_task(connection.run(app, make_scope()))
    for _ in range(20):
        await asyncio.sleep(0)
    assert not task.done()
    return task


def websocket(**extra):
    scope = make_scope() | {"type": "websocket", **extra}
    del scope["method"]
    return scope


@pytest.mark.parametrize("kind", ["lifespan", "unheard.of"])
@in_loop
async def test_other_scopes_pass_untouched(make_guard, kind):
    seen, given = [], ({"type": kind}, object(), object())

    async def app(*args):
        seen.append(args)

    await ASGIMiddleware(app, make_guard(Rule("none", rate="0/day")))(*given)
    assert seen == [given]


@in_loop
async def test_stream_is_not_buffered_and_its_slot_ends_with_it(make_guard):
    guard, connection = make_guard(SLOT, Rule("rate", rate="9/day")), Connection()

    async def app(scope, receive, send):
        await send(START)
        for sent, more in enumerate([True, True, False], 2):
            await send(chunk(b"a", more))
            assert (len(connection.sent), await is_free(guard)) == (sent, not more)

    await connection.run(ASGIMiddleware(app, guard), make_scope())
    assert (connection.response.body, START["headers"]) == (b"aaa", [])


@pytest.mark.parametrize("last", [chunk(), chunk(bytes(99999)), {"type": "http.response.pathsend"}])
@in_loop
async def test_error_after_the_response_is_not_the_routes(make_guard, last):
    async def app(scope, receive, send):
        await send(START)
        await send(last)
        raise KeyError

    guard = make_guard(SLOT, FRAGILE)
    with pytest.raises(KeyError):
        await Connection().run(ASGIMiddleware(app, guard), make_scope())
    assert await is_free(guard)


@pytest.mark.parametrize("error", [Overloaded, KeyError])
@in_loop
async def test_error_after_the_first_chunk_reaches_the_server(make_guard, error):
    async def app(scope, receive, send):
        await send(START)
        await send(chunk(b"a", True))
        raise error

    guard, connection = make_guard(SLOT, FRAGILE), Connection()
    with pytest.raises(error):
        await connection.run(ASGIMiddleware(app, guard), make_scope())
    assert (connection.response.body, await is_free(guard)) == (b"a", error is Overloaded)


@in_loop
async def test_refusal_in_a_task_group_is_answered_unless_a_real_error_came_too(make_guard):
    errors = [ExceptionGroup("inner", [Overloaded()])]

    async def app(*_):
        raise ExceptionGroup("outer", errors)

    assert (await call_asgi(ASGIMiddleware(app, make_guard()), make_scope())).status == 503
    errors.append(KeyError())
    with pytest.raises(ExceptionGroup):
        await call_asgi(ASGIMiddleware(app, make_guard()), make_scope())


@pytest.mark.parametrize("how", ["disconnect", "send fails", "cancel"])
@in_loop
async def test_client_that_leaves_frees_its_slot_and_opens_no_breaker(make_guard, how):
    guard, connection = make_guard(SLOT, FRAGILE), Connection(chunk(b"a", True, "http.request"))

    async def send(message):
        if message.get("body") == b"b":
            raise ConnectionResetError

    connection.send = send
    task = await begin(ASGIMiddleware(echo, guard), connection)
    assert not await is_free(guard)
    if how == "cancel":
        task.cancel()
    else:
        last = GONE if how == "disconnect" else chunk(b"b", True, "http.request")
        connection.incoming.put_nowait(last)
    with pytest.raises((KeyError, ConnectionResetError, asyncio.CancelledError)):
        await task
    assert await is_free(guard)


@pytest.mark.parametrize("how", ["disconnect", "cancel"])
@pytest.mark.parametrize("limit", [{"rate": "1/minute"}, {"concurrency": 1}])
@in_loop
async def test_waiter_that_leaves_keeps_nothing(make_guard, clock, limit, how):
    guard = make_guard(Rule("a", wait=90, queue=1, **limit), Rule("day", rate="2/day"))
    app, holder = ASGIMiddleware(echo, guard), Connection(chunk(b"", True, "http.request"))
    holding, leaver = await begin(app, holder), Connection()
    others = asyncio.all_tasks()
    leaving = await begin(app, leaver)
    if how == "cancel":
        leaving.cancel()
    else:
        leaver.incoming.put_nowait(GONE)
    await wait_until_async(lambda: asyncio.all_tasks() == others)
    follower = await begin(app, Connection())
    holder.incoming.put_nowait(chunk(kind="http.request"))
    await holding
    clock.advance(60)
    assert ((await follower).response.status, leaver.sent) == (200, [])


@in_loop
async def test_waiter_reads_little_ahead_and_loses_none_of_its_body(make_guard, clock):
    guard = make_guard(Rule("a", rate="1/minute", wait=60))
    assert await is_free(guard)
    parts = [bytes([n]) * 30000 for n in range(9)]
    connection = Connection(*[chunk(part, part != parts[-1], "http.request") for part in parts])
    task = await begin(ASGIMiddleware(echo, guard), connection)
    assert connection.incoming.qsize() == 6
    clock.advance(60)
    assert (await task).response.body == b"".join(parts)


@pytest.mark.parametrize("can_answer", [False, True])
@in_loop
async def test_handshake_is_refused_in_websocket_terms(make_guard, can_answer):
    app = ASGIMiddleware(None, make_guard(Rule("none", rate="0/day", methods="GET")))
    scope = websocket(extensions={"websocket.http.response": {}} if can_answer else None)
    connection = await Connection(CONNECT).run(app, scope)
    if can_answer:
        assert connection.sent[0]["type"] == "websocket.http.response.start"
        assert connection.response.json["status"] == 429
    else:
        assert connection.sent == [{"type": "websocket.close", "code": 1013}]


@in_loop
async def test_open_socket_holds_no_slot(make_guard):
    guard, free = make_guard(SLOT), []

    async def app(scope, receive, send):
        assert await receive() == CONNECT
        free.append(await is_free(guard))
        await send({"type": "websocket.accept"})
        free.append(await is_free(guard))

    await Connection(CONNECT).run(ASGIMiddleware(app, guard), websocket())
    assert free == [False, True]


@pytest.mark.filterwarnings("error")
@in_loop
async def test_app_that_checks_that_send_is_async_is_satisfied(make_guard):
    app = ASGIMiddleware(WsgiToAsgi(demo_app), make_guard(Rule("a", rate="9/day")))
    assert "RateLimit" in (await call_asgi(app, make_scope())).headers


@pytest.mark.parametrize("headers", [[], [(b"content-length", b"2")]], ids=["unsized", "sized"])
@in_loop
async def test_refusal_before_the_first_chunk_replaces_the_response(make_guard, headers):
    async def app(scope, receive, send):
        await send(START | {"headers": headers})
        await asyncio.sleep(0)
        raise Overloaded

    guard = make_guard(SLOT, FRAGILE)
    response = await call_asgi(ASGIMiddleware(app, guard), make_scope())
    assert (response.json["status"], await is_free(guard)) == (503, True)


def run_on(library, app, send):
    async def main():
        with anyio.fail_after(20):
            await app(make_scope(), None, send)

    anyio.run(main, backend=library)


@on_either_loop
@pytest.mark.parametrize("headers", [[], [(b"content-length", b"1")]], ids=["unsized", "sized"])
def test_headers_of_a_silent_stream_are_sent_all_the_same(make_guard, library, headers):
    sent, has_headers, request_id = [], anyio.Event(), ContextVar("request_id")

    async def send(message):
        has_headers.set()
        await anyio.sleep(0.01 if "status" in message else 0)  # the chunk must not overtake them
        sent.append((message.get("body"), request_id.get()))

    async def app(scope, receive, send):
        request_id.set(7)
        await send(START | {"headers": headers})
        await has_headers.wait()
        await send(chunk(b"a"))

    run_on(library, ASGIMiddleware(app, make_guard()), send)
    assert sent == [(None, 7), (b"a", 7)]


@in_loop
async def test_event_stream_opens_sooner_than_other_silent_streams(make_guard):
    async def app(scope, receive, send):
        await send(START | {"headers": [(b"content-type", scope["path"][1:].encode())]})
        await asyncio.Event().wait()

    guarded, connection = ASGIMiddleware(app, make_guard()), Connection()
    tasks = []
    for path in ("/text/csv", "/text/event-stream"):
        tasks.append(asyncio.create_task(connection.run(guarded, make_scope(path))))
    await wait_until_async(lambda: connection.sent)
    assert [start["headers"] for start in connection.sent] == [EVENTS]


@pytest.mark.parametrize("has_hooks", [True, False])
def test_silent_stream_opens_on_each_loop_that_serves_the_app(make_guard, has_hooks):
    async def app(scope, receive, send):
        if not has_hooks:  # the loop puts back the earlier ones when it ends
            sys.set_asyncgen_hooks(None, None)
        await send(START | {"headers": EVENTS})
        await has_headers.wait()

    async def send(message):
        has_headers.set()

    guarded = ASGIMiddleware(app, make_guard())
    for library in ("asyncio", "asyncio", "trio", "trio", "asyncio"):
        has_headers = anyio.Event()
        run_on(library, guarded, send)


def eager_task(loop, coroutine, **_):
    """As ``asyncio.eager_task_factory`` of Python 3.12, for a coroutine that never waits."""
    with pytest.raises(StopIteration):
        coroutine.send(None)
    return asyncio.Task(asyncio.sleep(0), loop=loop)


def task_without_options(loop, coroutine):
    """As factories that were written before Python 3.11 gave them a ``context``."""
    return asyncio.Task(coroutine, loop=loop)


@pytest.mark.parametrize("factory", [eager_task, task_without_options])
@in_loop
async def test_silent_streams_open_under_the_apps_task_factory(make_guard, factory):
    loop = asyncio.get_running_loop()

    async def app(scope, receive, send):
        await send(START | {"headers": EVENTS})
        await wait_until_async(lambda: connection.sent)

    guarded = ASGIMiddleware(app, make_guard())
    loop.set_task_factory(factory)
    try:
        for connection in (Connection(), Connection()):
            await connection.run(guarded, make_scope())
    finally:
        loop.set_task_factory(None)


@on_either_loop
def test_chunk_of_another_task_does_not_overtake_the_headers(make_guard, library):
    sent = []

    async def send(message):
        await anyio.sleep(0.01 if "status" in message else 0)
        sent.append(message.get("body"))

    async def app(scope, receive, send):
        await send(START)
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(send, chunk(b"a", True))

    run_on(library, ASGIMiddleware(app, make_guard()), send)
    assert sent == [None, b"a", b"a"]


@on_either_loop
def test_app_learns_that_its_late_headers_could_not_be_sent(make_guard, library):
    has_tried = anyio.Event()

    async def send(message):
        assert not has_tried.is_set()
        has_tried.set()
        raise ConnectionResetError

    async def app(scope, receive, send):
        await send(START | {"headers": EVENTS})
        await has_tried.wait()
        await send(chunk(b"a"))

    with pytest.raises(ConnectionResetError):
        run_on(library, ASGIMiddleware(app, make_guard()), send)


@in_loop
async def test_cancelled_request_leaves_no_task_sending_its_headers(make_guard):
    is_stuck, others = asyncio.Event(), asyncio.all_tasks()

    async def send(message):
        is_stuck.set()
        await never.wait()

    async def app(scope, receive, send):
        await send(START | {"headers": EVENTS})
        await never.wait()

    never, guard = asyncio.Event(), make_guard(SLOT)
    request = asyncio.create_task(ASGIMiddleware(app, guard)(make_scope(), None, send))
    await is_stuck.wait()
    request.cancel()
    await wait_until_async(lambda: asyncio.all_tasks() == others)
    assert await is_free(guard)


@in_loop
async def test_start_with_no_body_reaches_the_server(make_guard):
    app = ASGIMiddleware(lambda scope, receive, send: send(START), make_guard())
    assert (await Connection().run(app, make_scope())).sent == [START]


@pytest.mark.parametrize("side", ["receive", "send"])
@in_loop
async def test_error_of_a_layer_further_out_does_not_open_the_breaker(make_guard, side):
    async def object_to(*_):
        raise ValueError("too large")

    guard, connection = make_guard(FRAGILE), Connection()
    ends = {"receive": connection.incoming.get, "send": connection.send, side: object_to}
    with pytest.raises(ValueError, match="too large"):
        await ASGIMiddleware(echo, guard)(make_scope(), **ends)
    assert await is_free(guard)


@in_loop
async def test_two_adapters_of_one_guard_charge_once(make_guard):
    guard = make_guard(SLOT, Rule("two", rate="2/day"))
    app = ASGIMiddleware(ASGIMiddleware(echo, guard), guard)
    responses = [await call_asgi(app, make_scope()) for _ in range(3)]
    assert [(r.status, len(r.headers.getlist("RateLimit"))) for r in responses] == [
        (200, 1),
        (200, 1),
        (429, 1),
    ]
