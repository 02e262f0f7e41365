"""Guards the calls that are made with ``requests``."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, Unpack

import urllib3.exceptions
from requests import PreparedRequest, Response, exceptions
from requests.adapters import BaseAdapter, HTTPAdapter

from pyguard._native.base.refusals import BreakerOpen, Overloaded
from pyguard.clients.calls import Call, Caller, LibraryErrors
from pyguard.clients.settings import ClientOptions
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard


class UpstreamOpen(BreakerOpen, exceptions.ConnectionError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, exceptions.ConnectionError):
    """The host has ``concurrency`` calls to this upstream in flight."""


_UPSTREAM_ERRORS = (
    exceptions.ConnectionError,
    exceptions.Timeout,
    # What the body raises, before requests translates it.
    urllib3.exceptions.ProtocolError,
    urllib3.exceptions.ReadTimeoutError,
    urllib3.exceptions.SSLError,
)
_ERRORS = LibraryErrors(
    _UPSTREAM_ERRORS, (urllib3.exceptions.HTTPError,), UpstreamOpen, UpstreamFull
)


class GuardedAdapter(BaseAdapter):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        session = requests.Session()
        session.mount("https://", GuardedAdapter(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``adapter`` does the sending.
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
        self._caller = Caller("GuardedAdapter", guard, _ERRORS, {"timeout": timeout, **settings})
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
        is_replayable = isinstance(request.body, bytes | str | None)
        call = self._caller.call(
            request.method or "", request.url or "", is_replayable=is_replayable
        )
        options = {"stream": stream, "verify": verify, "cert": cert, "proxies": proxies}
        response = call.send(lambda: self._adapter.send(request, timeout=timeout, **options))
        # Digest authentication sends its second request through this.
        response.connection = self
        if response.raw is None or response._content_consumed:
            call.end()
        else:
            response.raw = _Body(response.raw, call)
        return response  # type: ignore[no-any-return]

    def close(self) -> None:
        self._adapter.close()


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
