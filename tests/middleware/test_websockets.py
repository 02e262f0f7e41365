"""Rules and limits with ``methods="WEBSOCKET"``."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import pytest
from fastapi import Depends, FastAPI, WebSocket
from flask import Flask

from pyguard import Overload, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware.fastapi import default_limit, limit
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.test_asgi import CONNECT, echo, websocket
from tests.support.clients import Connection, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

ONE = Rule("sockets", methods="WEBSOCKET", concurrency_per_key=1)
NONE = Rule("sockets", methods="WEBSOCKET", rate="0/day")
UPGRADE = {"Upgrade": "websocket", "Connection": "Upgrade"}
DISCONNECT = {"type": "websocket.disconnect", "code": 1006}


async def chat(scope, receive, send):
    """Does as its messages say. Once the socket has closed, it lingers until it is cancelled."""
    await receive()
    await send({"type": "websocket.accept"})
    text = (await receive()).get("text")
    if text == "raise":
        raise ZeroDivisionError
    if text == "close":
        await send({"type": "websocket.close"})
    if text != "return":
        await asyncio.Event().wait()


@asynccontextmanager
async def opened(app, **scope):
    connection = Connection(CONNECT)
    connection.task = asyncio.create_task(connection.run(app, websocket(**scope)))
    await wait_until_async(lambda: connection.sent or connection.task.done())
    connection.is_open = connection.sent[0]["type"] == "websocket.accept"
    try:
        yield connection
    finally:
        connection.task.cancel()
        with suppress(asyncio.CancelledError, ZeroDivisionError):
            await connection.task


async def opens(app, **scope):
    async with opened(app, **scope) as connection:
        return connection.is_open


def in_use(guard, name="sockets"):
    return guard.stats()["slots"]["rules"][name]["in_use"]


def ok(environ, start_response):
    start_response("200 OK", [])
    return [b""]


@pytest.mark.parametrize("end", ["disconnect", "close", "return", "raise", "cancel"])
@in_loop
async def test_slots_are_held_until_the_socket_closes(make_guard, end):
    guard = make_guard(Rule("sockets", methods="websocket", concurrency=1, concurrency_per_key=1))
    app = ASGIMiddleware(chat, guard)
    async with opened(app) as first:
        assert (first.is_open, await opens(app), in_use(guard)) == (True, False, 1)
        if end == "cancel":
            first.task.cancel()
        else:
            said = {"type": "websocket.receive", "text": end}
            first.incoming.put_nowait(DISCONNECT if end == "disconnect" else said)
        await wait_until_async(lambda: in_use(guard) == 0)
        assert await opens(app)


@in_loop
async def test_each_client_has_its_own_sockets_and_other_rules_let_go(make_guard):
    guard = make_guard(ONE, Rule("gets", methods="GET", concurrency=1, rate="9/day"))
    app = ASGIMiddleware(chat, guard)
    async with opened(app):
        assert [await opens(app), await opens(app, client=("198.51.100.9", 1))] == [False, True]
        assert (in_use(guard, "gets"), guard.stats()["rules"]["gets"]["served"]) == (0, 2)


@in_loop
async def test_breaker_and_adaptive_limit_judge_the_handshake_alone(make_guard):
    settings = {"concurrency": "auto", "concurrency_per_key": 1, "breaker": {"min_calls": 1}}
    guard = make_guard(Rule("sockets", methods="WEBSOCKET", **settings))
    app = ASGIMiddleware(chat, guard)
    async with opened(app) as first:
        assert (in_use(guard), await opens(app)) == (0, False)
        first.incoming.put_nowait({"type": "websocket.receive", "text": "raise"})
        await wait_until_async(first.task.done)
    assert await opens(app)


@in_loop
async def test_handshake_that_the_app_rejects_keeps_no_slot(make_guard):
    async def reject(scope, receive, send):
        await send({"type": "websocket.close"})
        await asyncio.Event().wait()

    guard = make_guard(ONE)
    async with opened(ASGIMiddleware(reject, guard)):
        assert await opens(ASGIMiddleware(chat, guard))


@in_loop
async def test_waiting_handshake_gets_the_slot_of_a_socket_that_closes(make_guard):
    guard = make_guard(Rule("sockets", methods="WEBSOCKET", concurrency=1, wait=50))
    app = ASGIMiddleware(chat, guard)
    async with opened(app) as first:
        second = asyncio.create_task(opens(app))
        await wait_until_async(lambda: guard.stats()["slots"]["rules"]["sockets"]["waiting"])
        first.incoming.put_nowait(DISCONNECT)
        assert await second


@pytest.mark.parametrize("is_own", [False, True])
@in_loop
async def test_fastapi_route_holds_its_slot_and_its_limit_replaces_the_default(make_guard, is_own):
    guard = make_guard(*[] if is_own else [ONE])
    own = [Depends(limit(guard, methods="WEBSOCKET", concurrency_per_key=1))] * is_own
    app = FastAPI(dependencies=[Depends(default_limit(guard, "0/day"))] * is_own)
    app.add_middleware(ASGIMiddleware, guard=guard)

    @app.websocket("/", dependencies=own)
    async def socket(socket: WebSocket):
        await socket.accept()
        await socket.receive()

    async with opened(app) as first:
        assert (first.is_open, await opens(app)) == (True, False)
        first.incoming.put_nowait(DISCONNECT)
        await first.task
        assert await opens(app)


@in_loop
async def test_channels_consumer_holds_its_slot(make_guard):
    from tests.middleware.django import django_site  # noqa: F401, I001 (it makes the settings)
    from channels.generic.websocket import AsyncWebsocketConsumer
    from channels.routing import ProtocolTypeRouter

    router = ProtocolTypeRouter({"websocket": AsyncWebsocketConsumer.as_asgi()})
    app = ASGIMiddleware(router, make_guard(ONE))
    async with opened(app) as first:
        assert (first.is_open, await opens(app)) == (True, False)
        first.incoming.put_nowait(DISCONNECT)
        await first.task
        assert await opens(app)


NO_HANDSHAKES = [
    {},
    {"method": "WEBSOCKET"},
    {"method": "websocket"},
    {"target": "/?_method=websocket"},
    {"headers": {"X-HTTP-Method-Override": "WEBSOCKET"}},
    {"headers": {"Upgrade": "h2c"}},
]


@pytest.mark.parametrize("sent", [*NO_HANDSHAKES, {"headers": UPGRADE}])
@in_loop
async def test_under_asgi_only_the_server_says_what_is_a_handshake(make_guard, sent):
    app = ASGIMiddleware(echo, make_guard(NONE))
    assert (await call_asgi(app, make_scope(**sent))).status == 200


@pytest.mark.parametrize("sent", NO_HANDSHAKES)
def test_under_wsgi_naming_the_method_makes_no_handshake(make_guard, sent):
    assert call_wsgi(WSGIMiddleware(ok, make_guard(NONE)), make_environ(**sent)).status == 200


@pytest.mark.parametrize(
    "sent",
    [
        {"headers": UPGRADE},
        {"headers": UPGRADE, "method": "POST"},
        {"headers": UPGRADE, "target": "/?_method=DELETE"},
        {"headers": {"Upgrade": "h2c, WebSocket"}},
        {"headers": {"Sec-WebSocket-Key": "x"}},
    ],
)
def test_under_wsgi_whatever_a_library_may_upgrade_is_a_handshake(make_guard, sent):
    assert call_wsgi(WSGIMiddleware(ok, make_guard(NONE)), make_environ(**sent)).status == 429


def test_under_wsgi_the_slot_is_held_while_the_view_serves_the_socket(make_guard):
    def view(environ, start_response):
        if environ["PATH_INFO"] == "/chat":
            seen.extend(call_wsgi(app, make_environ(headers=its)).status for its in (UPGRADE, {}))
            raise StopIteration  # as Flask-Sock ends a socket under gunicorn
        return ok(environ, start_response)

    app, seen = WSGIMiddleware(view, make_guard(ONE)), []
    with pytest.raises(StopIteration):
        app(make_environ("/chat", headers=UPGRADE), None)
    assert [*seen, call_wsgi(app, make_environ(headers=UPGRADE)).status] == [429, 200, 200]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_claiming_an_upgrade_dodges_no_rule(make_guard, method):
    app = WSGIMiddleware(ok, make_guard(ONE, Rule("own", methods=method, rate="0/day")))
    assert call_wsgi(app, make_environ(method=method, headers=UPGRADE)).status == 429


@pytest.mark.parametrize("sent", [{"headers": UPGRADE}, {"method": "WEBSOCKET"}])
def test_claiming_an_upgrade_earns_no_longer_wait(make_guard, sent):
    rule = Rule("sockets", methods="WEBSOCKET PUT", priority="high", max_wait=60)
    guard = make_guard(rule, overload=Overload(max_wait=0.25), trusted_proxies=1)
    app, old = WSGIMiddleware(ok, guard), {"HTTP_X_REQUEST_START": f"t={time.time() - 5:.3f}"}
    found = [call_wsgi(app, make_environ(**its) | old).status for its in (sent, {"method": "PUT"})]
    assert found == [503, 200]


@pytest.mark.parametrize("sent", [{"headers": {"Sec-WebSocket-Key": "x"}}, {"method": "WEBSOCKET"}])
def test_claiming_an_upgrade_dodges_no_default_limit(make_guard, sent):
    app = Flask(__name__)
    fg = FlaskGuard(make_guard(), app)
    fg.default_limit(app, "0/day")
    view = fg.limit("9/day", methods="WEBSOCKET")(lambda: "ok")
    app.add_url_rule("/", "any", view, methods=["GET", "WEBSOCKET"])
    assert call_wsgi(app, make_environ(**sent)).status == 429
