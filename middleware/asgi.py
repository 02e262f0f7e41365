"""The ASGI adapter."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from pyguard import waiting
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer
from pyguard.guard import Guard
from pyguard.middleware._front import Front, Raw, excuse

Receive = Callable[[], Awaitable[Raw]]
Send = Callable[[Raw], Awaitable[None]]
App = Callable[[Raw, Receive, Send], Awaitable[None]]

_STARTS = {"http.response.start", "websocket.http.response.start", "websocket.accept"}
_BODIES = {
    "http.response.body",
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.http.response.body",
}
_SMALL = 65536  # a last chunk of this size is sent at once; and a waiter reads no further ahead
_TRY_AGAIN_LATER = 1013


class ASGIMiddleware:
    """Guards an ASGI app: its HTTP requests and its WebSocket handshakes.

    app.add_middleware(ASGIMiddleware, guard=guard)
    """

    def __init__(self, app: App, guard: Guard) -> None:
        self.app = app
        self.guard = guard
        self._front = Front(guard)
        starlette = sys.modules.get("starlette.applications")
        if starlette and isinstance(app, starlette.Starlette):
            # Wrapped from outside, it would send its 500 before a refusal got this far.
            app.exception_handlers.setdefault(Refused, self._handle_in_starlette)

    async def __call__(self, scope: Raw, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        permit = self._front.enter(scope, asgi=True)
        exchange = _Exchange(permit, scope, receive, send)
        try:
            if permit.waiting and not await exchange.wait():
                return None
            if permit.refusal is not None:
                return await _send_answer(scope, send, self._front.answer(permit, permit.refusal))
            listens = permit.has_breaker or exchange.read_ahead
            await self.app(scope, exchange.receive if listens else receive, exchange.send)
        except BaseException as error:
            refusal = _refusal_in(error)
            permit.finish(exchange.status, refusal or error, False)
            if refusal is None or exchange.status:
                raise
            await _send_answer(scope, send, self._front.answer(permit, refusal))
        else:
            permit.finish(exchange.status or 500, None, False)
        return None

    async def _handle_in_starlette(self, connection: Any, refusal: Refused) -> App:
        answer = self._front.answer_from_view(connection.scope, refusal, asgi=True)
        return lambda scope, _, send: _send_answer(scope, send, answer)


def _refusal_in(error: BaseException) -> Refused | None:
    """A task group wraps what its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        found = [_refusal_in(each) for each in error.exceptions]
        return found[0] if all(found) else None
    return error if isinstance(error, Refused) else None


async def _send_answer(scope: Raw, send: Send, answer: Answer) -> None:
    kind = "http" if scope["type"] == "http" else "websocket.http"
    if kind != "http" and "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
    headers = [(name.lower().encode(), value.encode("latin-1")) for name, value in answer.headers]
    await send({"type": f"{kind}.response.start", "status": answer.status, "headers": headers})
    return await send({"type": f"{kind}.response.body", "body": answer.body})


class _Exchange:
    """Stands between the app and the server's ``receive`` and ``send``."""

    __slots__ = ("_permit", "_receive", "_scope", "_send", "read_ahead", "status")

    def __init__(self, permit: Permit, scope: Raw, receive: Receive, send: Send) -> None:
        self._permit = permit
        self._scope = scope
        self._receive = receive
        self._send = send
        self.read_ahead: deque[Raw] | None = None
        self.status = 0

    async def wait(self) -> bool:
        """Wait for the permit. False if the client left first, and so gave up its place."""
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
        message = self.read_ahead.popleft() if self.read_ahead else await self._receive()
        if message["type"].endswith(".disconnect"):
            excuse(self._scope)
        return message

    async def send(self, message: Raw) -> None:
        kind, permit = message["type"], self._permit
        if kind in _STARTS:
            self.status = message.get("status", 101)
            if limits := permit.headers(True):
                message = {**message, "headers": [*(message.get("headers") or ()), *limits]}
        elif kind == "websocket.close":
            self.status = self.status or 403
        if not permit.watches:
            return await self._send(message)
        is_last = kind in ("websocket.accept", "websocket.close") or (
            kind in _BODIES and not message.get("more_body")
        )
        # Once the client has the end it may ask again at once, and its slot should be free.
        if is_last and kind != "http.response.pathsend" and len(message.get("body", b"")) <= _SMALL:
            permit.finish(self.status, None, True)
        try:
            await self._send(message)
        except OSError:
            excuse(self._scope)
            raise
        if is_last:
            permit.finish(self.status, None, True)
        return None
