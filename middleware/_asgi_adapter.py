"""The slow paths of an ASGI request: waiting, refusing, and watching the response."""

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Literal

from pyguard._native.adapters.asgi import SendWrapper, SocketSlots, may_have_body
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.permit import ANSWERED, is_event_stream
from pyguard._runtime import waiting
from pyguard._runtime.libraries import loop_run, running_loop
from pyguard.middleware._core import loops
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.drain_asgi import (
    drain_async,
    drain_elsewhere,
    hangs_up_at_once,
)
from pyguard.middleware._core.errors import Raw, excuse
from pyguard.middleware._core.messages import (
    TRY_AGAIN_LATER,
    Receive,
    Send,
    headers_of,
    send_answer,
    with_refusal_headers,
)
from pyguard.middleware._frameworks.starlette_errors import (
    Handling,
    find_handling,
    has_own_handler,
    response_to,
)

_BODIES = {
    "http.response.body",
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.http.response.body",
}
_SMALL = 65536  # the most bytes in a last chunk that is sent at once, or that a waiter reads
_TICK = 0.1
_LONG_HOLD = 10  # ticks for which a stream's headers wait for its first chunk
_SHORT_HOLD = 2  # for an event stream, and for a response that has ended
_POLL = 0.01


class HoldTimer(set["GuardedSend"]):
    """One timer for all requests on a loop that hold their response start. It stops when empty.

    A timer for each request would cost more than the rest of the request.
    """

    loop: object = False  # the loop that it runs on, or False if stopped; None means "no loop"
    # Its `loop_run`, which shows cheaply that the loop is the same: on CPython 3.11, asking for the
    # loop is a system call.
    run: object = None

    def of_this_loop(self) -> "HoldTimer":
        """This timer if it runs on the current loop, and else a new one that does."""
        timer, loop = self, running_loop()
        if timer.loop is not loop:
            timer = HoldTimer()
            timer.loop = loop
            if loop is not None:
                loops.call_later(_TICK, timer._tick)
        timer.run = loop_run()
        return timer

    def _tick(self) -> None:
        # Over a copy: an eager task sends the start, and leaves this set, before ``tick`` returns.
        self -= {wrapper for wrapper in list(self) if wrapper.tick()}
        if self:
            loops.call_later(_TICK, self._tick)
        else:
            self.loop, self.run = False, None


class ASGIAdapter(Adapter):
    starlette_app: Any = None  # the outermost one, once it is known


class GuardedSend(SendWrapper):
    """One request's wrapper of ``send`` and ``receive``."""

    __slots__ = ()

    async def wait_or_refuse(self) -> Receive | Literal[False]:
        """Go on with a request that could not ``begin``. False if the app is not to run."""
        if self._permit.waiting and not await self._wait():
            return False
        if (refusal := self._permit.refusal) is None:
            return self.begin()
        await self.refuse(refusal)
        return False

    async def _wait(self) -> bool:
        """Wait for the permit. False if the client left first, and so gave up its place."""
        turn = self._adapter.wait_async(self._permit)
        if not (self._permit.may_wait and waiting.on_asyncio()):  # only for Redis, or under trio
            await turn
            return True
        self.read_ahead = deque()
        task = asyncio.ensure_future(turn)
        listening = asyncio.ensure_future(self._listen(self.read_ahead, task))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            listening.cancel()
        if task.cancelled():
            return False
        task.result()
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
        permit = self._permit
        self.readers += 1
        try:
            message: Raw = self.read_ahead.popleft() if self.read_ahead else await self._receive()
        except Exception:  # outer middleware rejects the body
            excuse(permit.request.raw)
            raise
        finally:
            self.readers -= 1
        kind = message["type"]
        if kind.endswith(".disconnect"):
            if self.has_read_body or not may_have_body(permit.request.raw):
                permit.abandoned()
            else:
                excuse(permit.request.raw)
            self.has_read_body = True
        elif kind == "http.request" and not message.get("more_body"):
            self.has_read_body = True
            if permit.request.method != "GET":
                permit.uploaded()
        return message

    async def _send_watched(self, message: Raw) -> None:
        kind, permit = message["type"], self._permit
        is_last = kind in ("websocket.accept", "websocket.close") or (
            kind in _BODIES and not message.get("more_body")
        )
        # The client may send its next request as soon as it has the end, so free the slot first.
        if is_last and kind != "http.response.pathsend" and len(message.get("body", b"")) <= _SMALL:
            permit.finish(self.status, None, True)
        elif kind in _BODIES:
            permit.answered(self.status)
        try:
            await (self._send_refusal(message) if self.drains else self._send(message))
        except OSError:
            permit.abandoned()
            raise
        except Exception:  # outer middleware has responded in the app's place
            excuse(permit.request.raw)
            raise
        if is_last:
            permit.finish(self.status, None, True)

    def tick(self) -> bool:
        """Count a timer tick. Once the start has been held long enough, send it and return True."""
        self.ticks += 1
        if self.ticks < _SHORT_HOLD:
            return False
        assert self.held  # or it would have left the timer
        start, *end = self.held
        has_events = _is_event_stream(start)
        if self.ticks < _LONG_HOLD and not (has_events or end):
            return False
        if has_events:
            self._permit.answered(self.status)
        self.cancel_release = loops.start_task(self._release_late, self.context)
        return True

    async def _release_late(self) -> None:
        try:
            await self.release(None)
        except Exception as error:  # for the app's next send to raise
            self.release_error, self.held = error, []

    async def _wait_for_release(self) -> None:
        """Wait while another task sends the held start, which no message may overtake."""
        while self.is_releasing:
            await loops.sleep(_POLL)
        if (error := self.release_error) is not None:
            self.held = self.release_error = None
            raise error

    def _review(self, start: Raw) -> Any:
        """Check an error response. Returns its start, or an awaitable that replaces it."""
        permit, scope = self._permit, self._permit.request.raw
        refusal = self._adapter.refusal_behind(permit, self.status, self._refusal_log.errors)
        if refusal is None:
            self.drains = ANSWERED in scope and self._must_drain()
            return start
        if self.status == 500 and not (
            has_own_handler(scope, refusal) and sys.exception() in (refusal, None)
        ):
            return self._replace(refusal, headers_of(start))
        self.drains = self._must_drain()
        answer = self._adapter.answer_from_view(scope, refusal, asgi=True)
        return with_refusal_headers(start, answer)

    async def _replace(self, refusal: Refused, replaced: HeaderList) -> None:
        self.is_replaced = True
        await self.refuse(refusal, self._adapter.replace(self._permit, refusal, replaced))

    async def fail(self, error: BaseException) -> bool:
        """Finish a request that raised. True if the error was a refusal and the client was told."""
        status = 0 if self.held and not self.is_releasing else self.status
        self.drop_held()
        refusal = self._adapter.fail(self._permit, error, status)
        if refusal is None or self.is_replaced:  # Starlette raises an error after its 500
            return refusal is not None
        if self.has_open_socket:
            await self._send({"type": "websocket.close", "code": TRY_AGAIN_LATER})
        elif not status:
            await self.refuse(refusal)
            refusal.__traceback__ = None  # or the whole request is a cycle, through its permit
        return self.has_open_socket or not status

    def refuse(self, refusal: Refused, answer: Answer | None = None) -> Awaitable[None]:
        self._refusal_log.close()
        scope = self._permit.request.raw
        answer = answer or self._adapter.refuse(self._permit, refusal)
        send = self._send_refusal if self._must_drain() else self._send
        # A shed request skips the app's handlers: the service has no time for them.
        if not (refusal.shed and refusal is self._permit.refusal) and (
            handling := find_handling(refusal, answer, scope, self._adapter.starlette_app)
        ):
            return self._send_handled(handling, answer, send)
        return send_answer(scope, send, answer)

    async def _send_handled(self, handling: Handling, answer: Answer, send: Send) -> None:
        scope = self._permit.request.raw
        response = await response_to(handling, answer, scope, self.receive)
        await response(scope, self.receive, send)

    def _must_drain(self) -> bool:
        scope = self._permit.request.raw
        if self.has_read_body or not may_have_body(scope):
            return False
        return not drain_elsewhere(scope, self._receive)

    async def _send_refusal(self, message: Raw) -> None:
        """Send a refusal, but end it only after the upload, or the server resets the connection."""
        scope, kind = self._permit.request.raw, message["type"]
        if hangs_up_at_once(scope):
            if kind == "http.response.start":
                await drain_async(self._discard_part)
        elif kind == "http.response.body" and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            await drain_async(self._discard_part)
            message = {"type": kind, "body": b""}
        return await self._send(message)

    async def _discard_part(self) -> int | None:
        """Discard the next part of the request body. Returns its size, or None at the end."""
        if self.readers:  # the app is reading in another task, and would get some of the messages
            await loops.sleep(_POLL)
            return None if self.has_read_body else 0
        message = await self.receive()
        return None if self.has_read_body else len(message.get("body", b""))


class GuardedSocket(GuardedSend):
    """A WebSocket's wrapper. Its permit ends with the handshake, but some slots last longer."""

    __slots__ = ("_slots",)

    def begin(self) -> Receive | Literal[False]:
        self._slots = SocketSlots()
        return super().begin() is not False and self.receive

    def end(self) -> None:
        self._slots.release()
        super().end()

    async def receive(self) -> Raw:
        message = await super().receive()
        if message["type"] == "websocket.disconnect":
            self._slots.release()
        return message

    async def _send_watched(self, message: Raw) -> None:
        if message["type"] == "websocket.accept":
            self._slots.take_from(self._permit)
        elif message["type"] == "websocket.close":
            self._slots.release()
        await super()._send_watched(message)


def _is_event_stream(start: Raw) -> bool:
    with suppress(TypeError, ValueError):  # it is for the server to object to bad headers
        return is_event_stream(headers_of(start))
    return False


# Some apps ask whether ``send`` is a coroutine function, as asgiref's WsgiToAsgi does.
if sys.version_info >= (3, 12):
    inspect.markcoroutinefunction(GuardedSend)
else:
    GuardedSend._is_coroutine = asyncio.coroutines._is_coroutine  # type: ignore[attr-defined]
