"""Guards the calls that are made with ``httpx``."""

from typing import TypeVar, Unpack

import httpx

from pyguard._native.base.refusals import BreakerOpen, Overloaded, RateLimited
from pyguard.clients._httpx import AsyncTransport, Binding, Transport, wrap_transports
from pyguard.clients.libraries import Refusals
from pyguard.clients.settings import ClientOptions
from pyguard.config.durations import Duration
from pyguard.guard import Guard

__all__ = [
    "AsyncGuardedTransport",
    "DeadlineExceeded",
    "GuardedTransport",
    "UpstreamFull",
    "UpstreamLimited",
    "UpstreamOpen",
    "guard_client",
]

Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)


class UpstreamOpen(BreakerOpen, httpx.ConnectError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, httpx.ConnectError):
    """The host already has ``concurrency`` calls to this upstream in flight."""


class UpstreamLimited(RateLimited, httpx.ConnectError):
    """The call would have to wait too long for its turn under ``rate``."""


class DeadlineExceeded(Overloaded, httpx.ReadTimeout):
    """The request's deadline has passed. Handlers of time-outs catch this too."""


_BINDING = Binding(httpx, Refusals(UpstreamOpen, UpstreamFull, UpstreamLimited, DeadlineExceeded))


class GuardedTransport(Transport[httpx.BaseTransport], httpx.BaseTransport):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        client = httpx.Client(transport=GuardedTransport(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``transport`` does the sending; by default, a new
    ``httpx.HTTPTransport()``, which uses no proxy.
    """

    _binding = _BINDING


class AsyncGuardedTransport(AsyncTransport[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport):
    """``GuardedTransport``, for an ``AsyncClient``.

    client = httpx.AsyncClient(transport=AsyncGuardedTransport(guard, timeout=2))
    """

    _binding = _BINDING


def guard_client(
    guard: Guard, client: Client, *, timeout: Duration | None = 5, **settings: Unpack[ClientOptions]
) -> Client:
    """Guards all of a client's calls, and returns it. It keeps its TLS, pool and proxy settings.

        client = guard_client(guard, httpx.Client(verify=context), timeout=2, concurrency=8)

    The settings are those of ``GuardedTransport``.
    """
    kinds = GuardedTransport, AsyncGuardedTransport
    wrap_transports(guard, client, kinds, {"timeout": timeout, **settings})
    return client
