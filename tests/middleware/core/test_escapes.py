"""A refusal that escapes a view gets its answer under any framework, and hides no other error."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import falcon
import falcon.asgi
import gevent
import pytest

from pyguard import Overloaded, Refused, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.middleware.servers import frameworks
from tests.support.clients import Connection, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.running import in_loop

FRAGILE = Rule("route", breaker={"min_calls": 1})


@pytest.fixture
def guard(make_guard):
    return make_guard(FRAGILE, Rule("address", rate="9/day"))


@pytest.fixture
def spent(guard):
    limiter = guard.limiter("spent", "1/minute")
    limiter.acquire()
    return limiter


def stamped_wsgi(app):
    def layer(environ, start_response):
        def start(status, headers, *error):
            return start_response(status, [*headers, ("X-Layer", "yes")], *error)

        return app(environ, start)

    return layer


def stamped_asgi(app):
    async def layer(scope, receive, send):
        async def stamp(message):
            headers = [*message.get("headers", ()), (b"x-layer", b"yes")]
            await send({**message, "headers": headers})

        await app(scope, receive, stamp)

    return layer


@pytest.fixture(params=frameworks.WSGI + frameworks.ASGI)
def get(request, guard, spent):
    """The app has middleware of its own, which hides the framework from the adapter."""
    app = request.param(spent)
    if request.param in frameworks.WSGI:
        guarded = WSGIMiddleware(stamped_wsgi(app), guard)
        return lambda path: call_wsgi(guarded, make_environ(path))
    guarded = ASGIMiddleware(stamped_asgi(app), guard)

    async def get(path):
        connection = Connection()
        with suppress(KeyError):  # Starlette raises an error after its 500
            await connection.run(guarded, make_scope(path) | {"raw_path": path.encode()})
        return connection.response

    return lambda path: asyncio.run(get(path))


@pytest.mark.parametrize("way", ["bare", "wrapped", "quoted", "thread"])
def test_refusal_that_escapes_a_view_is_answered_and_is_no_failure(get, way):
    response = get(f"/{way}")
    assert response.status == 429
    assert response.json["retry_after"] == 60
    for name in ("Content-Type", "Content-Length", "RateLimit", "Retry-After", "X-Layer"):
        assert len(response.headers.getlist(name)) == 1
    assert get("/ok").status == 200


@pytest.mark.parametrize("way", ["handled", "bug", "own"])
def test_refusal_that_the_view_caught_hides_no_500(get, way):
    assert (get(f"/{way}").status, get("/ok").status) == (500, 503)


@pytest.mark.parametrize("caught", [Refused, Exception])
def test_app_with_no_framework_keeps_its_500_after_a_refusal(guard, spent, caught):
    def app(environ, start_response):
        try:  # noqa: SIM105
            frameworks.take("bare", spent)
        except caught:
            pass
        start_response("500 Oops", [])
        return []

    assert call_wsgi(WSGIMiddleware(app, guard), make_environ()).status == 500


@pytest.mark.parametrize("make", [frameworks.bottle, frameworks.falcon])
def test_refusal_is_answered_though_the_framework_is_not_on_the_stack(guard, spent, make):
    """Nor is it where Falcon is compiled, as in the wheels of 4.0."""

    def buffering(environ, start_response):
        response = call_wsgi(make(spent), environ)
        start_response(f"{response.status} Done", list(response.headers))
        return [response.body]

    app = WSGIMiddleware(buffering, guard)
    assert [call_wsgi(app, make_environ(path)).status for path in ("/bare", "/own")] == [429, 500]


@in_loop
async def test_bug_in_a_quart_handler_of_refusals_stays_a_500(guard, spent):
    app = frameworks.quart(spent)
    app.register_error_handler(Refused, lambda refusal: {}["a bug"])
    scope = make_scope("/bare") | {"raw_path": b"/bare"}
    assert (await call_asgi(ASGIMiddleware(app, guard), scope)).status == 500


@pytest.mark.parametrize("is_asgi", [False, True])
def test_error_behind_a_500_is_not_left_on_the_request(make_guard, is_asgi):
    """Its frames lead back to the request, so all that they hold would wait for the collector."""

    def wsgi(environ, start_response):
        try:
            raise KeyError
        except KeyError:
            start_response("500 Oops", [])
        return []

    async def asgi(scope, receive, send):
        try:
            raise KeyError
        except KeyError:
            await send({"type": "http.response.start", "status": 500, "headers": []})

    if is_asgi:
        asyncio.run(call_asgi(ASGIMiddleware(asgi, make_guard()), raw := make_scope()))
    else:
        call_wsgi(WSGIMiddleware(wsgi, make_guard()), raw := make_environ())
    assert not any(isinstance(value, KeyError) for value in raw.values())


def test_frameworks_own_handler_is_kept_and_gains_retry_after(guard):
    def sink(request, response):
        raise Overloaded(retry_after=1)

    def handle(request, response, error, params):
        response.status, response.text = 503, "mine"

    app = falcon.App()
    app.add_sink(sink)
    app.add_error_handler(Refused, handle)
    for _ in range(2):  # the first has not opened the breaker
        response = call_wsgi(WSGIMiddleware(app, guard), make_environ())
        assert (response.body, "Retry-After" in response.headers) == (b"mine", True)


class Meeting:
    """Falcon middleware. Both requests have left their views before either is answered."""

    def __init__(self, meet):
        self.meet = meet

    def process_response(self, *_):
        self.meet()

    async def process_response_async(self, *_):
        await self.meet()


def test_threads_keep_their_refusals_apart(guard, spent):
    app = frameworks.falcon(spent)
    app.add_middleware(Meeting(threading.Barrier(2, timeout=20).wait))
    guarded = WSGIMiddleware(app, guard)
    with ThreadPoolExecutor(2) as pool:
        responses = pool.map(call_wsgi, [guarded] * 2, map(make_environ, ["/bare", "/own"]))
    assert [response.status for response in responses] == [429, 500]


def test_greenlets_keep_their_refusals_apart(guard, spent):
    app = frameworks.falcon(spent)
    app.add_middleware(Meeting(gevent.sleep))
    guarded = WSGIMiddleware(app, guard)
    jobs = [gevent.spawn(call_wsgi, guarded, make_environ(path)) for path in ("/own", "/bare")]
    assert [job.get().status for job in jobs] == [500, 429]


@in_loop
async def test_tasks_keep_their_refusals_apart(guard, spent):
    app = frameworks.falcon_asgi(spent)
    app.add_middleware(Meeting(asyncio.Barrier(2).wait))
    guarded = ASGIMiddleware(app, guard)
    calls = [call_asgi(guarded, make_scope(path)) for path in ("/bare", "/own")]
    assert [response.status for response in await asyncio.gather(*calls)] == [429, 500]


def test_next_request_of_a_thread_does_not_inherit_a_refusal(guard, spent):
    app = WSGIMiddleware(frameworks.falcon(spent), guard)
    assert [call_wsgi(app, make_environ(path)).status for path in ("/bare", "/own")] == [429, 500]


def test_request_keeps_few_refusals_and_none_afterwards(guard):
    made, most = weakref.WeakSet(), []

    def app(environ, start_response):
        for _ in range(1000):
            made.add(Overloaded())
        most.append(len(made))
        start_response("200 OK", [])
        return []

    call_wsgi(WSGIMiddleware(app, guard), make_environ())
    gc.collect()
    assert (most[0] <= 8, len(made)) == (True, 0)


def test_errors_that_are_each_others_cause_reach_the_server(guard):
    first, second = KeyError(), ValueError()
    first.__cause__, second.__cause__ = second, first

    def app(environ, start_response):
        raise first

    with pytest.raises(KeyError):
        call_wsgi(WSGIMiddleware(app, guard), make_environ())
