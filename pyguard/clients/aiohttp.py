"""Guards the calls that are made with ``aiohttp``."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any, Unpack

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse

from pyguard._native.base.refusals import BreakerOpen, Overloaded, RateLimited
from pyguard.clients.calls import Call, Caller, Headers
from pyguard.clients.libraries import Library, Refusals
from pyguard.clients.retries import IDEMPOTENT
from pyguard.clients.settings import ClientOptions
from pyguard.config.durations import Duration
from pyguard.guard import Guard

__all__ = [
    "DeadlineExceeded",
    "GuardedMiddleware",
    "UpstreamFull",
    "UpstreamLimited",
    "UpstreamOpen",
]


class UpstreamOpen(BreakerOpen, aiohttp.ClientConnectionError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, aiohttp.ClientConnectionError):
    """The host already has ``concurrency`` calls to this upstream in flight."""


class UpstreamLimited(RateLimited, aiohttp.ClientConnectionError):
    """The call would have to wait too long for its turn under ``rate``."""


class DeadlineExceeded(Overloaded, aiohttp.SocketTimeoutError):
    """The request's deadline has passed. Handlers of time-outs catch this too."""


# Not a plain ClientConnectionError, which wraps an error in the code that produces an upload.
_UPSTREAM_ERRORS = (
    aiohttp.ClientOSError,
    aiohttp.ClientConnectionResetError,
    aiohttp.ServerConnectionError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientResponseError,  # here, an answer that is not HTTP, or a proxy's refusal
)
_LIBRARY = Library(
    _UPSTREAM_ERRORS,
    (aiohttp.ClientError,),
    (TimeoutError,),
    aiohttp.SocketTimeoutError,
    Refusals(UpstreamOpen, UpstreamFull, UpstreamLimited, DeadlineExceeded),
    status="status",
)

# After a lost connection, aiohttp sends an idempotent request through the middlewares once more,
# which would double the attempts and bypass the budget. Such a repeat has the timer of the first
# request, and gets its error.
_LOST: ContextVar[tuple[object, Exception] | None] = ContextVar("pyguard.lost", default=None)


class GuardedMiddleware:
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        middleware = GuardedMiddleware(guard, timeout=2, concurrency=8)
        session = aiohttp.ClientSession(middlewares=[middleware])

    ``timeout`` bounds every call until its headers arrive. aiohttp's own time-outs apply as well.
    """

    def __init__(
        self, guard: Guard, *, timeout: Duration | None = None, **settings: Unpack[ClientOptions]
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller("GuardedMiddleware", guard, _LIBRARY, options)

    async def __call__(self, request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        timer = getattr(request, "_timer", request)  # it is private, so a release may drop it
        if lost := _LOST.get():
            _LOST.set(None)
            if lost[0] is timer:
                raise lost[1]
        # A middleware is not shown the time-out of a single call, only that of the session.
        session = request.session.timeout
        timeouts = (self._caller.settings.timeout, session.total, session.sock_read)
        timeout = min(filter(None, timeouts), default=None)
        is_replayable = isinstance(request.body, bytes | aiohttp.BytesPayload)
        call = Call(self._caller, request, timeout, is_replayable=is_replayable)
        try:
            response = await call.send_async(partial(self._attempt, call, request, handler), _close)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            if request.method in IDEMPOTENT and not isinstance(error, aiohttp.ClientConnectorError):
                _LOST.set((timer, error))
            raise
        if response.connection is None or response.status == 101:  # all here, or a WebSocket
            call.end()
        else:
            response.connection.add_callback(call.end)
            response.content = _Body(response.content, call)  # type: ignore[assignment]
        return response

    async def _attempt(
        self, call: Call, request: ClientRequest, handler: ClientHandlerType, headers: Headers
    ) -> ClientResponse:
        own = self._caller.settings.timeout
        seconds = (own and call.limit.fit(own)) or call.limit.until_deadline()
        replaced = [(name, its) for name in headers for its in request.headers.getall(name, ())]
        request.headers.update(headers)
        try:
            return await _within(seconds, handler(request))  # type: ignore[no-any-return]
        finally:  # an outer middleware may send the request again
            for name in headers:
                request.headers.popall(name, None)
            request.headers.extend(replaced)


async def _within(seconds: float, step: Awaitable[Any]) -> Any:
    if seconds == inf:
        return await step
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await step
    except TimeoutError as error:
        if timeout.expired():
            raise aiohttp.SocketTimeoutError(f"no answer in {seconds:.3f} seconds") from error
        raise


async def _close(response: ClientResponse) -> None:
    response.release()


class _Body:
    """Wraps ``response.content``, to end the call when a read fails or meets the deadline."""

    _content: aiohttp.StreamReader
    _call: Call

    def __init__(self, content: aiohttp.StreamReader, call: Call) -> None:
        vars(self).update(_content=content, _call=call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return aiohttp.StreamReader  # aiohttp asks, when this is the body of another request

    def __getattr__(self, name: str) -> Any:
        if name in ("iter_any", "iter_chunked", "iter_chunks"):
            return partial(getattr(aiohttp.StreamReader, name), self)
        found = getattr(self._content, name)
        if name in ("read", "readany", "readchunk", "readexactly", "readline", "readuntil"):
            return partial(self._read, found)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._content, name, value)

    def __aiter__(self) -> Any:
        return aiohttp.StreamReader.__aiter__(self)  # type: ignore[arg-type]

    async def _read(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._call.reading():
            try:
                return await _within(self._call.limit.until_deadline(), read(*args, **kwargs))
            except TimeoutError as error:
                if type(error) is TimeoutError:  # aiohttp's `total`, which cancels from outside
                    self._call.cancelled()
                raise
