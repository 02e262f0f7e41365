"""Notices a server or proxy that hides who the client is, and says so once in each worker."""

import gc
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from pyguard._native.request import Request
from pyguard.logs import logger

# The classes that can put the first entry of X-Forwarded-For, which a client writes, in place of
# the peer; and whether an instance does.
_REWRITERS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("uvicorn.middleware.proxy_headers", "ProxyHeadersMiddleware"): lambda layer: (
        getattr(layer, "always_trust", False)  # before uvicorn 0.31
        or getattr(getattr(layer, "trusted_hosts", None), "always_trust", False)
    ),
    ("granian.utils.proxies", "_Forwarders"): lambda hosts: getattr(hosts, "always_trust", False),
    ("daphne.server", "Server"): lambda server: (
        str(getattr(server, "proxy_forwarded_address_header", "")).lower() == "x-forwarded-for"
    ),
}
_FROZEN_BY_PYTHON = 5000  # objects; from 3.12 on, the interpreter freezes a few hundred itself

# A health check asks for a path or two, every few seconds. Traffic does more.
_BUSY_REQUESTS, _BUSY_NANOSECONDS, _MANY_PATHS = 20, 5_000_000_000, 5

_UNTRUSTED = (
    "A private peer sent forwarding headers, which are ignored because trusted_proxies is not "
    "set. If it is your proxy, all clients now count as one: list it in trusted_proxies."
)
_FIRST_HOP = (
    "The server takes the client from the first entry of X-Forwarded-For, which any client can "
    "forge (uvicorn's --forwarded-allow-ips='*', granian's trusted_hosts='*' or daphne's "
    "--proxy-headers). pyguard reads the header itself, and takes only private addresses for "
    "proxies. If a CDN or another proxy has a public address, its clients count as one: set "
    "trusted_proxies."
)
_MISSING = (
    "Requests from a peer in trusted_proxies have no X-Forwarded-For, so all of its clients count "
    "as one. "
)
_WAITRESS = (
    "waitress removes that header: start it with --no-clear-untrusted-proxy-headers, or "
    "clear_untrusted_proxy_headers=False."
)
_OTHER = "Have the proxy set that header, and check that the server does not remove it."


def _instances(kind: type) -> list[object]:
    """Servers keep their settings from the app, so only the collector can lead to them."""
    found = [each for each in gc.get_referrers(kind) if type(each) is kind]
    if found or gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        return found
    gc.unfreeze()
    try:
        return [each for each in gc.get_referrers(kind) if type(each) is kind]
    finally:
        gc.freeze()


def _is_stripped_by_waitress(request: Request) -> bool:
    channel = getattr(request.raw.get("waitress.client_disconnected"), "__self__", None)
    settings = getattr(channel, "adj", None)
    passed_on = getattr(settings, "trusted_proxy_headers", None) or ()
    clears = getattr(settings, "clear_untrusted_proxy_headers", False)
    return bool(clears) and "x-forwarded-for" not in passed_on


class ProxyWatch:
    """The slow paths of ``Proxies``. ``now`` gives nanoseconds."""

    def __init__(self, now: Callable[[], int], *, has_trust: bool) -> None:
        self._now = now
        self._has_trust = has_trust
        self._times: deque[int] = deque(maxlen=_BUSY_REQUESTS)
        self._paths: set[int] = set()

    def server_takes_first_hop(self) -> bool:
        """It searches the heap if such a server is loaded, so it is asked once."""
        for (module, name), takes_first_hop in _REWRITERS.items():
            kind = getattr(sys.modules.get(module), name, None)
            if kind is not None and any(map(takes_first_hop, _instances(kind))):
                if not self._has_trust:
                    logger().warning(_FIRST_HOP)
                return True
        return False

    def real_peer(self, receive: object) -> str | None:
        """Empty on a Unix socket. Only uvicorn's own ``receive`` leads to it: else ``None``."""
        transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
        if not hasattr(transport, "get_extra_info"):
            return None
        peer = transport.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else ""

    def warn_of_untrusted_proxy(self) -> None:
        logger().warning(_UNTRUSTED)

    def note_missing_header(self, request: Request, is_first: bool) -> bool:
        """One of an unbroken run of trusted requests with no header. True once it has warned."""
        if is_first:
            self._times.clear()
            self._paths.clear()
        now = self._now()
        self._times.append(now)
        self._paths.add(hash(request.path))
        times = tuple(self._times)  # another thread may clear them
        is_busy = len(times) == _BUSY_REQUESTS and now - times[0] < _BUSY_NANOSECONDS
        if _is_stripped_by_waitress(request):
            logger().warning(_MISSING + _WAITRESS)
        elif is_busy or len(self._paths) >= _MANY_PATHS:
            logger().warning(_MISSING + _OTHER)
        else:
            return False
        return True
