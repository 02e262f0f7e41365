"""Guards the calls that are made with ``httpx``."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import anyio
import httpx

from pyguard._native.base.refusals import BreakerOpen, Overloaded
from pyguard.clients.calls import Call, Caller, LibraryErrors
from pyguard.clients.settings import ClientOptions
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard, parts_of


class UpstreamOpen(BreakerOpen, httpx.ConnectError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, httpx.ConnectError):
    """The host has ``concurrency`` calls to this upstream in flight."""


_UPSTREAM_ERRORS = (
    httpx.NetworkError,
    httpx.RemoteProtocolError,
    httpx.ProxyError,
    # Not PoolTimeout: calls to other upstreams may have filled the pool.
    httpx.ConnectTimeout,
    httpx.ReadTimeout,
    httpx.WriteTimeout,
)
_ERRORS = LibraryErrors(
    _UPSTREAM_ERRORS,
    (httpx.HTTPError, httpx.StreamError, httpx.InvalidURL),
    UpstreamOpen,
    UpstreamFull,
)

# A client with no time-out set sends these same float objects, so `is` tells it from an explicit 5.
_NOT_GIVEN = httpx.Client(transport=httpx.BaseTransport(), trust_env=False).timeout.as_dict()

Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)


def guard_client(
    guard: Guard, client: Client, *, timeout: Duration | None = 5, **settings: Unpack[ClientOptions]
) -> Client:
    """Guards all of a client's calls, and returns it. It keeps its TLS, pool and proxy settings.

        client = guard_client(guard, httpx.Client(verify=context), timeout=2, concurrency=8)

    The settings are those of ``GuardedTransport``.
    """
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise ConfigError(f"guard_client: needs an httpx client, not {type(client).__name__}")
    if isinstance(client._transport, GuardedTransport | AsyncGuardedTransport):
        raise ConfigError("guard_client: this client is guarded already")
    kind: Any = GuardedTransport if isinstance(client, httpx.Client) else AsyncGuardedTransport
    guarded = partial(kind, guard, timeout=timeout, **settings)
    client._transport = guarded(client._transport)
    # Proxies are mounts too. A mount of None means the client's own transport.
    client._mounts = {url: mount and guarded(mount) for url, mount in client._mounts.items()}
    return client


class GuardedTransport(httpx.BaseTransport):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        client = httpx.Client(transport=GuardedTransport(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``transport`` does the sending; by default, a new
    ``httpx.HTTPTransport()``, which uses no proxy.
    """

    def __init__(
        self,
        guard: Guard,
        transport: httpx.BaseTransport | None = None,
        *,
        timeout: Duration | None = 5,
        **settings: Unpack[ClientOptions],
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller("GuardedTransport", guard, _ERRORS, options)
        self._transport = httpx.HTTPTransport() if transport is None else transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _prepare(self._caller, request)
        return _track_body(call.send(partial(self._transport.handle_request, request)), call)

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
        timeout: Duration | None = 5,
        **settings: Unpack[ClientOptions],
    ) -> None:
        options = {"timeout": timeout, **settings}
        self._caller = Caller("AsyncGuardedTransport", guard, _ERRORS, options)
        self._attachment = parts_of(guard).attachment
        self._transport = httpx.AsyncHTTPTransport() if transport is None else transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if first_sync := self._attachment.first_sync:
            await first_sync.wait_async()
        call = _prepare(self._caller, request)
        while True:
            call.begin()
            try:
                response = await self._transport.handle_async_request(request)
            except BaseException as error:
                if (pause := call.raised(error)) is None:
                    raise
            else:
                pause = call.answered(response.status_code, response.headers)
                if pause is None:
                    return _track_body(response, call)
                await response.aclose()
            await anyio.sleep(pause)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._transport.aclose()


def _prepare(caller: Caller, request: httpx.Request) -> Call:
    timeouts = dict.fromkeys(_NOT_GIVEN, caller.settings.timeout)
    for step, seconds in request.extensions.get("timeout", {}).items():
        if seconds is not None and seconds is not _NOT_GIVEN.get(step):
            timeouts[step] = seconds
    request.extensions = {**request.extensions, "timeout": timeouts}
    is_replayable = isinstance(request.stream, httpx.ByteStream)
    return caller.call(request.method, str(request.url), is_replayable=is_replayable)


def _track_body(response: httpx.Response, call: Call) -> httpx.Response:
    if response.is_closed:
        call.end()
    else:
        response.stream = _Body(response.stream, call)
    return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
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
