"""The transports for ``httpx`` and ``httpx2``, which have one interface but no class in common.

This module imports neither. Each library's own module mixes its classes into these.
"""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack

from pyguard.clients.calls import Call, Caller, Headers
from pyguard.clients.libraries import Library, Refusals
from pyguard.clients.settings import ClientOptions
from pyguard.clients.time_limits import TimeLimit
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard

Inner = TypeVar("Inner")


class Binding:
    """One of the two libraries, and the classes that are made for it."""

    def __init__(self, httpx: ModuleType, refusals: Refusals) -> None:
        upstream_errors = (
            httpx.NetworkError,
            httpx.RemoteProtocolError,
            httpx.ProxyError,
            # Not PoolTimeout: calls to other upstreams may have filled the pool.
            httpx.ConnectTimeout,
            httpx.ReadTimeout,
            httpx.WriteTimeout,
        )
        caller_errors = (httpx.HTTPError, httpx.StreamError, httpx.InvalidURL)
        self.httpx = httpx
        self.library = Library(
            upstream_errors, caller_errors, (httpx.TimeoutException,), httpx.ReadTimeout, refusals
        )
        self.body = type("Body", (_Body, httpx.SyncByteStream, httpx.AsyncByteStream), {})
        # A client with no time-out set sends these same float objects, so `is` tells it from a 5.
        unset = httpx.Client(transport=httpx.BaseTransport(), trust_env=False)
        self.not_given: dict[str, float] = unset.timeout.as_dict()


class _Guarded(Generic[Inner]):
    _binding: ClassVar[Binding]
    _default: ClassVar[str]  # the class of transport that sends, unless one is given

    def __init__(
        self,
        guard: Guard,
        transport: Inner | None = None,
        *,
        timeout: Duration | None = 5,
        **settings: Unpack[ClientOptions],
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller(type(self).__name__, guard, self._binding.library, options)
        default = getattr(self._binding.httpx, self._default)
        self._transport: Any = default() if transport is None else transport

    def _prepare(self, request: Any, send: Any) -> tuple[Call, Any]:
        """Return the call, and the function that makes one attempt."""
        not_given = self._binding.not_given
        timeouts: dict[str, float | None] = dict.fromkeys(not_given, self._caller.settings.timeout)
        for step, seconds in request.extensions.get("timeout", {}).items():
            if seconds is not None and seconds is not not_given.get(step):
                timeouts[step] = seconds
        connect, read = timeouts["connect"], timeouts["read"]
        timeout = None if read is None else max(connect or 0, read)
        is_replayable = isinstance(request.stream, self._binding.httpx.ByteStream)
        call = Call(self._caller, request, timeout, is_replayable=is_replayable)

        def attempt(headers: Headers) -> Any:
            # The caller may send its request again, and a redirect is made from it.
            sent = copy.copy(request)
            sent.stream = request.stream
            sent.extensions = {**request.extensions, "timeout": timeouts.copy()}
            if call.limit.shortens_steps():
                fitted = _Timeouts(timeouts, call.limit, request.extensions.get("trace"))
                trace = fitted.trace_async if isinstance(self, AsyncTransport) else fitted.trace
                sent.extensions.update(timeout=fitted, trace=trace)
            if headers:
                sent.headers = request.headers.copy()
                sent.headers.update(headers)
            return send(sent)

        return call, attempt

    def _track_body(self, response: Any, call: Call) -> Any:
        if response.is_closed:
            call.end()
        else:
            response.stream = self._binding.body(response.stream, call)
        return response


class Transport(_Guarded[Inner]):
    _default = "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        call, attempt = self._prepare(request, self._transport.handle_request)
        return self._track_body(call.send(attempt, self._binding.httpx.Response.close), call)

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def close(self) -> None:
        self._transport.close()


class AsyncTransport(_Guarded[Inner]):
    _default = "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        call, attempt = self._prepare(request, self._transport.handle_async_request)
        response = await call.send_async(attempt, self._binding.httpx.Response.aclose)
        return self._track_body(response, call)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._transport.aclose()


def wrap_transports(
    guard: Guard, client: Any, kinds: tuple[Any, Any], options: Mapping[str, object]
) -> None:
    """Wrap each of a client's transports. ``kinds`` are the guarded ones, blocking and async."""
    httpx = kinds[0]._binding.httpx
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        kind = type(client)
        raise ConfigError(
            f"guard_client: needs an {httpx.__name__} client, not {kind.__name__} "
            f"from {kind.__module__}"
        )
    if isinstance(client._transport, _Guarded):
        raise ConfigError("guard_client: this client is guarded already")
    guarded = partial(kinds[isinstance(client, httpx.AsyncClient)], guard, **options)
    client._transport = guarded(client._transport)
    # Proxies are mounts too. A mount of None means the client's own transport.
    client._mounts = {url: mount and guarded(mount) for url, mount in client._mounts.items()}


class _Timeouts(dict[str, float | None]):
    """An attempt's time-outs. httpcore gets each as its step begins, so each fits what is left.

    But not over HTTP/2, where a read or a write that times out fails every call on the connection.
    Only httpcore's trace tells which protocol it has chosen.
    """

    def __init__(self, given: dict[str, float | None], limit: TimeLimit, trace: Any) -> None:
        super().__init__({step: limit.fit(seconds) for step, seconds in given.items()})
        self._given = given
        self._limit = limit
        self._callers_trace = trace
        self._is_shared = False

    def trace(self, event: str, info: object) -> Any:
        self._is_shared |= event.startswith("http2.")
        return self._callers_trace and self._callers_trace(event, info)

    async def trace_async(self, event: str, info: object) -> None:
        if (traced := self.trace(event, info)) is not None:
            await traced

    def get(self, step: str, default: Any = None, /) -> Any:
        if step not in self._given:
            return default
        return self._given[step] if self._is_shared else self._limit.fit(self._given[step])


class _Body:
    """Ends the call when the body is broken or closed. httpx closes a fully read body."""

    def __init__(self, stream: Any, call: Call) -> None:
        self._stream = stream
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        with self._call.reading():
            for chunk in self._stream:
                yield chunk
                self._call.note_reading()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._call.reading():
            async for chunk in self._stream:
                yield chunk
                self._call.note_reading()

    def close(self) -> None:
        self._call.end()
        self._stream.close()

    async def aclose(self) -> None:
        self._call.end()
        await self._stream.aclose()
