"""``time_left()`` in threads, greenlets and tasks, in streams, and after the request."""

import asyncio
import contextvars
import gc
import io
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from wsgiref.util import FileWrapper

import gevent
import pytest

from pyguard import Rule, time_left
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.middleware.core import sites
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

name, site = sites.name, sites.site
START = {"type": "http.response.start", "status": 200, "headers": []}


def within(seconds):
    return {} if seconds is None else {"X-Request-Timeout-Ms": str(seconds * 1000)}


def wsgi(guard, work, body=()):
    def view(environ, start_response):
        work()
        start_response("200 OK", [])
        return body

    return WSGIMiddleware(view, guard)


def ask(app, seconds):
    return call_wsgi(app, make_environ(headers=within(seconds)))


def test_it_counts_down_to_zero(make_guard, clock):
    seen = []
    ask(
        wsgi(make_guard(), lambda: [seen.append(time_left()) or clock.advance(2) for _ in "abc"]), 3
    )
    assert seen == [3, 1, 0]


def test_each_thread_has_its_own(make_guard):
    together, seen = threading.Barrier(3), {}

    def work():
        together.wait(20)
        seen[threading.get_ident()] = time_left()
        together.wait(20)

    app = wsgi(make_guard(), work)
    with ThreadPoolExecutor(3) as pool:
        threads = list(pool.map(lambda it: ask(app, it) and threading.get_ident(), [1, None, 3]))
    assert [seen[each] for each in threads] == [1, None, 3]


def test_each_greenlet_has_its_own(make_guard):
    seen = []

    def work():
        gevent.sleep(0)
        seen.append(time_left())
        gevent.sleep(0)

    app = wsgi(make_guard(), work)
    gevent.joinall([gevent.spawn(ask, app, each) for each in (1, None, 3)], raise_error=True)
    assert seen == [1, None, 3]


def test_tasks_share_their_requests_until_it_ends(make_guard):
    seen, later = {}, []

    async def view(scope, receive, send):
        await asyncio.sleep(0)
        seen[scope["path"]] = [time_left(), await asyncio.to_thread(time_left)]
        later.append(contextvars.copy_context())
        await send(START)
        await send({"type": "http.response.body", "body": b"a", "more_body": True})
        seen[scope["path"]].append(time_left())
        await send({"type": "http.response.body"})
        seen[scope["path"]].append(time_left())  # as a background task does

    async def serve():
        app = ASGIMiddleware(view, make_guard())
        scopes = [make_scope(f"/{each}", headers=within(each)) for each in (1, None, 3)]
        await asyncio.gather(*(call_asgi(app, scope) for scope in scopes))

    asyncio.run(serve())
    assert seen == {"/1": [1, 1, 1, None], "/None": [None] * 4, "/3": [3, 3, 3, None]}
    assert [context.run(time_left) for context in later] == [None] * 3


def test_stream_keeps_it_to_the_end(make_guard):
    body = (str(time_left()).encode() for _ in "abc")
    assert ask(wsgi(make_guard(), int, body), 2).body == b"2.0" * 3
    assert time_left() is None


def test_it_ends_with_a_request_that_raises_or_is_refused(make_guard):
    app = wsgi(make_guard(Rule("all", rate="1/day")), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:
        ask(app, 2)
    assert (kept.value.__traceback__ is not None, time_left()) == (True, None)
    assert (ask(app, 2).status, time_left()) == (429, None)


def test_next_request_does_not_inherit_it_from_a_file_that_is_still_being_sent(make_guard):
    guard, seen = make_guard(), []
    environ = make_environ(headers=within(2)) | {"wsgi.file_wrapper": FileWrapper}
    sending = wsgi(guard, int, FileWrapper(io.BytesIO(b"a")))(environ, lambda *_: None)
    for seconds in None, 9:
        ask(wsgi(guard, lambda: seen.append(time_left())), seconds)
        assert time_left() is None
    sending.close()
    assert (seen, time_left()) == ([None, 9], None)


def test_requests_that_overlap_in_one_context_leave_nothing_behind(make_guard):
    app, bodies = wsgi(make_guard(), int, iter([])), []

    def blocks_after(count):
        for _ in range(count):
            bodies[:] = [app(make_environ(headers=within(2)), lambda *_: None)]
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(5000) - before < 2500
    bodies.pop().close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_process_that_a_request_forks_has_none(make_guard):
    seen = []

    def work():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            seen.extend([pool.submit(time_left).result(60), time_left()])

    ask(wsgi(make_guard(), work), 2)
    assert seen == [None, 2]


def test_list_reaches_the_server_as_it_is(make_guard):
    body = [b"a"]
    assert wsgi(make_guard(), int, body)(make_environ(headers=within(2)), lambda *_: None) is body
    assert time_left() is None


def test_request_that_makes_another_in_its_own_process_gets_its_own_back(make_guard):
    guard, seen = make_guard(), []
    inner = wsgi(guard, lambda: seen.append(time_left()))
    ask(wsgi(guard, lambda: ask(inner, 1) and seen.append(time_left())), 5)
    assert seen == [1, 5]


def test_under_two_guards_it_is_the_sooner(make_guard):
    seen = []
    inner = wsgi(
        make_guard(Rule("all", deadline=7), name="inner"), lambda: seen.append(time_left())
    )
    ask(WSGIMiddleware(inner, make_guard(Rule("all", deadline=2))), None)
    assert seen == [2]


def test_view_of_each_framework_sees_it(make_guard, site):
    get = site(make_guard(Rule("all", deadline=9)), "9/day", time_left)
    for path in "/inside", "/limited/7":
        assert [get(path, headers=within(each)).json for each in (4, None)] == [[4], [9]]
    assert (get("/inside", headers=within(0)).status, time_left()) == (503, None)
