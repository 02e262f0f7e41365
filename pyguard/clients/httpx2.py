"""Guards the calls that are made with ``httpx2``."""

from typing import TypeVar, Unpack

import httpx2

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

Client = TypeVar("Client", httpx2.Client, httpx2.AsyncClient)


class UpstreamOpen(BreakerOpen, httpx2.ConnectError):
    """The upstream's breaker is open. Handlers of connection errors catch this too."""


class UpstreamFull(Overloaded, httpx2.ConnectError):
    """The host already has ``concurrency`` calls to this upstream in flight."""


class UpstreamLimited(RateLimited, httpx2.ConnectError):
    """The call would have to wait too long for its turn under ``rate``."""


class DeadlineExceeded(Overloaded, httpx2.ReadTimeout):
    """The request's deadline has passed. Handlers of time-outs catch this too."""


_BINDING = Binding(httpx2, Refusals(UpstreamOpen, UpstreamFull, UpstreamLimited, DeadlineExceeded))


class GuardedTransport(Transport[httpx2.BaseTransport], httpx2.BaseTransport):
    """Gives each upstream a breaker, a cap of 100 calls in flight, and up to 2 retries a call.

        client = httpx2.Client(transport=GuardedTransport(guard, timeout=2, concurrency=8))

    ``timeout`` is for calls that give none. ``transport`` does the sending; by default, a new
    ``httpx2.HTTPTransport()``, which uses no proxy.
    """

    _binding = _BINDING


class AsyncGuardedTransport(AsyncTransport[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """``GuardedTransport``, for an ``AsyncClient``.

    client = httpx2.AsyncClient(transport=AsyncGuardedTransport(guard, timeout=2))
    """

    _binding = _BINDING


def guard_client(
    guard: Guard, client: Client, *, timeout: Duration | None = 5, **settings: Unpack[ClientOptions]
) -> Client:
    """Guards all of a client's calls, and returns it. It keeps its TLS, pool and proxy settings.

        client = guard_client(guard, httpx2.Client(verify=context), timeout=2, concurrency=8)

    The settings are those of ``GuardedTransport``.
    """
    kinds = GuardedTransport, AsyncGuardedTransport
    wrap_transports(guard, client, kinds, {"timeout": timeout, **settings})
    return client
