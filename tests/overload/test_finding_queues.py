"""The search for a server's queue, and the ticker that it starts, in unusual set-ups."""

import asyncio
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trio

from pyguard import Overload
from pyguard._overload.connections import Connections
from pyguard._overload.servers import QueueFinder
from pyguard._overload.tickers import watch
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.overload.test_signals import QUIET, async_view, view
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope
from tests.support.running import in_loop


def wsgi_request(**fields):
    return SimpleNamespace(raw=make_environ() | fields, scope=None)


def asgi_request(**fields):
    scope = make_scope() | fields
    return SimpleNamespace(raw=scope, scope=scope)


def test_server_with_other_private_attributes_is_served_and_logged(make_guard, caplog):
    app = WSGIMiddleware(view, make_guard(overload=QUIET))
    environ = make_environ() | {"waitress.client_disconnected": lambda: False}
    assert [call_wsgi(app, dict(environ)).status for _ in range(2)] == [200, 200]
    assert caplog.text.count("the server's queue raised AttributeError") == 1


@in_loop
@pytest.mark.parametrize("server", [None, (None, None), ("", 80), ("localhost", "http")])
async def test_scope_may_name_no_usable_server(server):
    assert QueueFinder()(asgi_request(server=server), None).loop is not None


def test_queue_from_a_search_that_lost_a_race_is_replaced():
    find = QueueFinder()
    first, _second = find(wsgi_request(), None), find(wsgi_request(), None)
    replacement = find(wsgi_request(), first)
    assert replacement is not first
    assert find(wsgi_request(), replacement) is replacement


@in_loop
async def test_mounted_wsgi_app_keeps_the_loops_queue():
    find = QueueFinder()
    queue = find(asgi_request(), None)
    assert await asyncio.to_thread(find, wsgi_request(), queue) is queue


@in_loop
@pytest.mark.parametrize(("version", "is_counted"), [("1.1", True), ("2", False)])
async def test_connections_bound_the_queue_only_under_http_1(version, is_counted):
    queue = QueueFinder()(asgi_request(http_version=version), None)
    assert (queue.connections is not None) == is_counted


def test_connections_count_whether_accepted_or_not():
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(40):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        for _ in range(20):
            stack.enter_context(listener.accept()[0])
        assert Connections()() >= 80  # both ends are in this process


def test_ticker_starts_on_trio_from_another_thread(monkeypatch):
    async def main():
        ticked = trio.Event()
        monkeypatch.setattr(
            "pyguard._overload.tickers.LoopTurns",
            lambda start, _: SimpleNamespace(start=start, run=True, tick=ticked.set),
        )
        turns = watch(trio.lowlevel.current_trio_token(), runs_in_order=True)
        await trio.to_thread.run_sync(turns.start, turns)
        with trio.fail_after(60):
            await ticked.wait()

    trio.run(main)


def test_loop_that_is_run_afresh_for_each_request_gathers_no_tickers(make_guard):
    app = ASGIMiddleware(async_view, make_guard(overload=Overload(50)))
    with asyncio.Runner() as runner:
        for _ in range(20):
            runner.run(call_asgi(app, make_scope()))
        runner.run(asyncio.sleep(0.02))  # each ticker comes due
        assert "_on_asyncio" not in repr(runner.get_loop()._scheduled)
