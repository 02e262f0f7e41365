"""The ASGI adapter."""

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from pyguard import waiting
from pyguard._native.asgi import Relay
from pyguard._native.gate import VISIT
from pyguard._native.refusals import Refused
from pyguard.answers import Answer
from pyguard.guard import Guard
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.drain import closes_on_a_body, drain_async
from pyguard.middleware._core.errors import Raw, excuse
from pyguard.middleware._front import meet_django

Receive = Callable[[], Awaitable[Raw]]
Send = Callable[[Raw], Awaitable[None]]
App = Callable[[Raw, Receive, Send], Awaitable[None]]

_BODIES = {
    "http.response.body",
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.http.response.body",
}
_SMALL = 65536  # a last chunk of this size is sent at once; and a waiter reads no further ahead
_TRY_AGAIN_LATER = 1013
_DEEPEST = 100  # a proxy object can make up attributes without end


class ASGIMiddleware:
    """Guards an ASGI app: its HTTP requests and its WebSocket handshakes.

    app.add_middleware(ASGIMiddleware, guard=guard)
    """

    def __init__(self, app: App, guard: Guard) -> None:
        self.app = app
        self.guard = guard
        self._adapter = Adapter(guard)
        self._gate = self._adapter.gate
        self._has_met_app = False
        self._root_path = ""

    async def __call__(self, scope: Raw, receive: Receive, send: Send) -> None:
        if not self._has_met_app:
            self._meet_app()
            self._has_met_app = scope["type"] != "lifespan"  # which may mount more
        if scope["type"] not in ("http", "websocket"):
            self._gate.attachment.heed()  # so as to join the fleet before the first request
            return await self.app(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        gate = self._gate
        if gate.minds_queue_age:
            permit = self._adapter.admit(scope, True, None, receive)
        else:
            permit = gate.admit(scope, True, self._adapter)
        exchange = _Exchange(permit, receive, send)
        try:
            if permit.waiting and not await exchange.wait():
                return None
            if permit.refusal is not None:
                answer = self._adapter.refuse(permit, permit.refusal)
                return await _send_answer(scope, send, answer, exchange.receive)
            listens = permit.has_breaker or exchange.read_ahead
            await self.app(scope, exchange.receive if listens else receive, exchange)
        except BaseException as error:
            refusal = self._adapter.fail(permit, error, exchange.status)
            if refusal is not None and exchange.has_open_socket:
                return await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
            if refusal is None or exchange.status:
                raise
            await _send_answer(scope, send, self._adapter.refuse(permit, refusal))
        else:
            permit.finish(exchange.status or 500, None, False)
        finally:
            scope.pop(VISIT, None)
        return None

    def _meet_app(self) -> None:
        """Put off until the first call, when its routes are all there."""
        meet_django(self.app)
        for app, is_mounted in _starlette_apps(self.app):
            # Each would send its own 500 before a refusal got this far.
            app.exception_handlers.setdefault(Refused, self._handle_in_starlette)
            if not is_mounted:  # FastAPI strips this before it routes, so rules must too
                self._root_path = getattr(app, "root_path", "")

    async def _handle_in_starlette(self, connection: Any, refusal: Refused) -> App:
        if connection.scope["type"] == "websocket":
            raise refusal  # there is no 500 to forestall, and it may be too late for an answer
        answer = self._adapter.answer_from_view(connection.scope, refusal, asgi=True)
        unread = None if getattr(connection, "_stream_consumed", True) else connection.receive
        return lambda scope, _, send: _send_answer(scope, send, answer, unread)


def _starlette_apps(outermost: object) -> Iterator[tuple[Any, bool]]:
    """The Starlette apps behind any middleware and routers, and whether each is mounted."""
    starlette = sys.modules.get("starlette.applications")
    seen: dict[int, object] = {}
    ahead = [(outermost, False, 0)]
    while starlette and ahead:
        app, is_mounted, depth = ahead.pop()
        if app is None or id(app) in seen or depth > _DEEPEST:
            continue
        seen[id(app)] = app
        if isinstance(app, starlette.Starlette):
            yield app, is_mounted
        if isinstance(routes := getattr(app, "routes", None), list):
            ahead += [(route, True, depth + 1) for route in routes]
        ahead.append((getattr(app, "app", None), is_mounted, depth + 1))


async def _send_answer(
    scope: Raw, send: Send, answer: Answer, unread: Receive | None = None
) -> None:
    """``unread`` gives a body that the app has not touched."""
    kind = "http" if scope["type"] == "http" else "websocket.http"
    if kind != "http" and "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
    headers = [(name.lower().encode(), value.encode("latin-1")) for name, value in answer.headers]
    await send({"type": f"{kind}.response.start", "status": answer.status, "headers": headers})
    if unread is None or not closes_on_a_body(scope):
        return await send({"type": f"{kind}.response.body", "body": answer.body})
    await send({"type": "http.response.body", "body": answer.body, "more_body": True})
    await drain_async(unread)
    return await send({"type": "http.response.body", "body": b""})


class _Exchange(Relay):
    """Stands between the app and the server's ``receive`` and ``send``: the slow paths."""

    __slots__ = ()

    async def wait(self) -> bool:
        """Wait for the permit. False if the client left first, and so gave up its place."""
        if not (self._permit.patient and waiting.on_asyncio()):  # only for Redis, or under trio
            await waiting.wait_async(self._permit)
            return True
        self.read_ahead = deque()
        turn = asyncio.ensure_future(waiting.wait_async(self._permit))
        listening = asyncio.ensure_future(self._listen(self.read_ahead, turn))
        try:
            await asyncio.wait([turn])
        finally:
            turn.cancel()
            listening.cancel()
        if turn.cancelled():
            return False
        turn.result()
        return True

    async def _listen(self, messages: deque[Raw], turn: asyncio.Future[None]) -> None:
        size = 0
        while size < _SMALL:
            messages.append(await self._receive())
            if messages[-1]["type"].endswith(".disconnect"):
                turn.cancel()
                return
            size += len(messages[-1].get("body", b"")) + 256
            await asyncio.sleep(0)

    async def receive(self) -> Raw:
        message: Raw = self.read_ahead.popleft() if self.read_ahead else await self._receive()
        if message["type"].endswith(".disconnect"):
            excuse(self._permit.request.raw)
        return message

    async def _send_watched(self, message: Raw) -> None:
        kind, permit = message["type"], self._permit
        is_last = kind in ("websocket.accept", "websocket.close") or (
            kind in _BODIES and not message.get("more_body")
        )
        # Once the client has the end it may ask again at once, and its slot should be free.
        if is_last and kind != "http.response.pathsend" and len(message.get("body", b"")) <= _SMALL:
            permit.finish(self.status, None, True)
        try:
            await self._send(message)
        except OSError:
            excuse(self._permit.request.raw)
            raise
        if is_last:
            permit.finish(self.status, None, True)


# Some apps ask whether ``send`` is a coroutine function, as asgiref's WsgiToAsgi does.
if sys.version_info >= (3, 12):
    inspect.markcoroutinefunction(_Exchange)
else:
    _Exchange._is_coroutine = asyncio.coroutines._is_coroutine  # type: ignore[attr-defined]
