"""Guards the calls that are made with ``requests``."""

import socket
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any, Self, Unpack

import urllib3
import urllib3.exceptions
from requests import PreparedRequest, Response, exceptions
from requests.adapters import BaseAdapter, HTTPAdapter

from pyguard._native.base.refusals import BreakerOpen, Overloaded, RateLimited
from pyguard.clients.calls import Call, Caller, Headers
from pyguard.clients.libraries import Library, Refusals
from pyguard.clients.settings import ClientOptions
from pyguard.clients.time_limits import TimeLimit
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard

__all__ = ["DeadlineExceeded", "GuardedAdapter", "UpstreamFull", "UpstreamLimited", "UpstreamOpen"]


class UpstreamOpen(BreakerOpen, exceptions.ConnectionError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, exceptions.ConnectionError):
    """The host already has ``concurrency`` calls to this upstream in flight."""


class UpstreamLimited(RateLimited, exceptions.ConnectionError):
    """The call would have to wait too long for its turn under ``rate``."""


class DeadlineExceeded(Overloaded, exceptions.ReadTimeout):
    """The request's deadline has passed. Handlers of time-outs catch this too."""


_UPSTREAM_ERRORS = (
    exceptions.ConnectionError,
    exceptions.Timeout,
    # What the body raises, before requests translates it.
    urllib3.exceptions.ProtocolError,
    urllib3.exceptions.ReadTimeoutError,
    urllib3.exceptions.SSLError,
)
_LIBRARY = Library(
    _UPSTREAM_ERRORS,
    (urllib3.exceptions.HTTPError,),
    (exceptions.Timeout, urllib3.exceptions.ReadTimeoutError),
    exceptions.ReadTimeout,
    Refusals(UpstreamOpen, UpstreamFull, UpstreamLimited, DeadlineExceeded),
)


class GuardedAdapter(BaseAdapter):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        session = requests.Session()
        session.mount("https://", GuardedAdapter(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``adapter`` does the sending; by default, a new
    ``HTTPAdapter()``.
    """

    def __init__(
        self,
        guard: Guard,
        adapter: BaseAdapter | None = None,
        *,
        timeout: Duration | None = 10,
        **settings: Unpack[ClientOptions],
    ) -> None:
        super().__init__()
        self._caller = Caller("GuardedAdapter", guard, _LIBRARY, {"timeout": timeout, **settings})
        self._adapter = HTTPAdapter() if adapter is None else adapter
        if isinstance(adapter, HTTPAdapter) and adapter.max_retries.total not in (0, False):
            raise ConfigError(
                "GuardedAdapter: adapter has max_retries, which would bypass the retry budget; "
                "leave that out, and set retries here"
            )

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        default = self._caller.settings.timeout
        if isinstance(timeout, tuple):
            timeout = tuple(default if part is None else part for part in timeout)
        elif timeout is None:
            timeout = default
        connect, read = steps = _steps(timeout)
        whole = None if read is None else max(connect or 0, read)
        is_replayable = isinstance(request.body, bytes | str | None)
        call = Call(self._caller, request, whole, is_replayable=is_replayable)
        options = {"stream": stream, "verify": verify, "cert": cert, "proxies": proxies}
        fitted = timeout

        def attempt(headers: Headers) -> Response:
            nonlocal fitted
            sent = request.copy() if headers else request  # the caller may send its own again
            sent.headers.update(headers)
            fitted = self._fit(steps, call.limit) or timeout
            return self._adapter.send(sent, timeout=fitted, **options)

        response: Any = call.send(attempt, Response.close)
        # Digest authentication makes its second request from the one, and sends it by the other.
        response.request, response.connection = request, self
        if response.raw is None or response._content_consumed:
            call.end()
        else:
            if fitted is not timeout:
                _fit_reads(response.raw, read, call.limit)
            response.raw = _Body(response.raw, call)
        return response  # type: ignore[no-any-return]

    def _fit(self, steps: tuple[float | None, float | None], limit: TimeLimit) -> Any:
        """The time-out for one attempt, or ``None`` if the caller's own needs no change."""
        connect, read = fitted = limit.fit(steps[0]), limit.fit(steps[1])
        if limit.until_deadline() < inf and isinstance(self._adapter, HTTPAdapter):
            return urllib3.Timeout(total=limit.fit(None), connect=connect, read=read)
        return None if fitted == steps else fitted

    def close(self) -> None:
        self._adapter.close()


def _steps(timeout: Any) -> tuple[float | None, float | None]:
    """The seconds to connect and to read, from any form of time-out that requests takes."""
    if isinstance(timeout, urllib3.Timeout):
        (started := timeout.clone()).start_connect()
        timeout = started.connect_timeout, started.read_timeout
    connect, read = timeout if isinstance(timeout, tuple) and len(timeout) == 2 else [timeout] * 2
    return _seconds(connect), _seconds(read)


def _seconds(value: object) -> float | None:
    return value if isinstance(value, int | float) else None


def _fit_reads(raw: Any, seconds: float | None, limit: TimeLimit) -> None:
    """Set the socket's time-out before each of its reads, if ``http.client`` is what reads it.

    One read of the body may be any number of reads of the socket, so a body that trickles could
    outlast the deadline.
    """
    try:
        stream = raw._fp.fp.raw
    except AttributeError:
        return
    if type(stream) is socket.SocketIO:
        weak = weakref.proxy(stream)

        def readinto(buffer: Any) -> int | None:
            if limit.is_past_deadline():
                raise TimeoutError
            weak._sock.settimeout(limit.fit(seconds))
            return socket.SocketIO.readinto(weak, buffer)

        vars(stream)["readinto"] = readinto


class _Body:
    """Wraps ``response.raw``, and ends the call when the body is fully read, broken or closed."""

    _raw: Any
    _call: Call

    def __init__(self, raw: Any, call: Call) -> None:
        vars(self).update(_raw=raw, _call=call)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._raw, name)
        if name in ("stream", "read_chunked"):
            return partial(self._chunks, found)
        if name in ("read", "read1", "readinto", "readline", "readlines", "drain_conn"):
            return partial(self._read, found)
        if name in ("close", "release_conn"):
            return partial(self._close, found)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._raw, name, value)

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks(self._raw.__iter__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self, chunks: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[bytes]:
        with self._call.reading():
            for chunk in chunks(*args, **kwargs):
                yield chunk
                self._call.note_reading()
        self._call.end()

    def _read(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._call.reading():
            data = read(*args, **kwargs)
        if self._raw.closed:
            self._call.end()
        return data

    def _close(self, close: Callable[[], object]) -> None:
        self._call.end()
        close()
