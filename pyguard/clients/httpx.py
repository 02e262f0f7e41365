"""Guards the calls that are made with ``httpx``."""

import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, Unpack

import anyio
import httpx

from pyguard._native.refusals import BreakerOpen, Overloaded
from pyguard.clients.calls import Call, Caller, Dialect
from pyguard.clients.settings import ClientOptions
from pyguard.config.durations import Duration
from pyguard.guard import Guard


class UpstreamOpen(BreakerOpen, httpx.ConnectError):
    """Code that copes with an upstream that is down copes with this too."""


class UpstreamFull(Overloaded, httpx.ConnectError):
    """The host has ``concurrency`` calls to this upstream in flight."""


_FAULTS = (
    httpx.NetworkError,
    httpx.RemoteProtocolError,
    httpx.ProxyError,
    # Not PoolTimeout: calls to other upstreams may have filled the pool.
    httpx.ConnectTimeout,
    httpx.ReadTimeout,
    httpx.WriteTimeout,
)
_DIALECT = Dialect(_FAULTS, UpstreamOpen, UpstreamFull)

# What a client sends when it was given no time-out. Nothing else tells us that it was not.
_NOT_GIVEN = httpx.Timeout(5.0).as_dict()


class GuardedTransport(httpx.BaseTransport):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        client = httpx.Client(transport=GuardedTransport(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``transport`` does the sending.
    """

    def __init__(
        self,
        guard: Guard,
        transport: httpx.BaseTransport | None = None,
        *,
        timeout: "Duration | None" = 5,
        **settings: Unpack[ClientOptions],
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller("GuardedTransport", guard, _DIALECT, options)
        self._transport = httpx.HTTPTransport() if transport is None else transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _prepare(self._caller, request)
        while True:
            call.begin()
            try:
                response = self._transport.handle_request(request)
            except BaseException as error:
                if (pause := call.raised(error)) is None:
                    raise
            else:
                pause = call.answered(response.status_code, response.headers.get("Retry-After"))
                if pause is None:
                    return _follow(response, call)
                response.close()
            time.sleep(pause)

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def close(self) -> None:
        self._transport.close()


class AsyncGuardedTransport(httpx.AsyncBaseTransport):
    """``GuardedTransport``, for an ``AsyncClient``.

    client = httpx.AsyncClient(transport=AsyncGuardedTransport(guard, timeout=2))
    """

    def __init__(
        self,
        guard: Guard,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        timeout: "Duration | None" = 5,
        **settings: Unpack[ClientOptions],
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller("AsyncGuardedTransport", guard, _DIALECT, options)
        self._transport = httpx.AsyncHTTPTransport() if transport is None else transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _prepare(self._caller, request)
        while True:
            call.begin()
            try:
                response = await self._transport.handle_async_request(request)
            except BaseException as error:
                if (pause := call.raised(error)) is None:
                    raise
            else:
                pause = call.answered(response.status_code, response.headers.get("Retry-After"))
                if pause is None:
                    return _follow(response, call)
                await response.aclose()
            await anyio.sleep(pause)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._transport.aclose()


def _prepare(caller: Caller, request: httpx.Request) -> Call:
    given = request.extensions.get("timeout", _NOT_GIVEN)
    timeouts = dict.fromkeys(_NOT_GIVEN, caller.settings.timeout)
    if given != _NOT_GIVEN:
        timeouts |= {step: seconds for step, seconds in given.items() if seconds is not None}
    request.extensions = {**request.extensions, "timeout": timeouts}
    is_replayable = isinstance(request.stream, httpx.ByteStream)
    return caller.call(request.method, str(request.url), is_replayable=is_replayable)


def _follow(response: httpx.Response, call: Call) -> httpx.Response:
    if response.is_closed:
        call.end()
    else:
        response.stream = _Body(response.stream, call)
    return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Ends the call when the body is broken or closed. httpx closes one that is spent."""

    def __init__(self, stream: Any, call: Call) -> None:
        self._stream = stream
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except GeneratorExit:  # the reader has had enough, and has yet to close
            raise
        except BaseException as error:
            self._call.end(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            self._call.end(error)
            raise

    def close(self) -> None:
        self._call.end()
        self._stream.close()

    async def aclose(self) -> None:
        self._call.end()
        await self._stream.aclose()
