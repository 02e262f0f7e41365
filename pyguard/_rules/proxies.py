"""Detects a server or proxy that hides the client's address, and warns once in each worker."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any

from pyguard._native.http.address import Networks
from pyguard._native.http.request import Proxies, Request
from pyguard._runtime.logs import fields, logger
from pyguard.config.guard import GuardSettings

# Server classes that can replace the peer with the first entry of X-Forwarded-For, which a client
# can forge. Each has a test of whether an instance is set up to do so.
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
_SERVERS = ("uvicorn", "granian", "daphne")  # prefixes of module names
# The attributes that lead from a server to its app, and from each layer of that to the next.
_LINKS = ("config", "loaded_app", "app", "application", "middleware_stack")
_MAX_OBJECTS = 10_000

# These thresholds tell real traffic from health checks, which ask for a path or two now and then.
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
    "Requests from a peer in trusted_proxies have no %s, so all of its clients count as one. %s"
)
_WAITRESS = (
    "waitress removes that header: start it with --no-clear-untrusted-proxy-headers, or "
    "clear_untrusted_proxy_headers=False."
)
_OTHER = "Have the proxy set that header, and check that the server does not remove it."


def _variables(frames: list[FrameType], packages: tuple[str, ...]) -> list[Any]:
    theirs = [each for each in frames if str(each.f_globals.get("__name__")).startswith(packages)]
    return [value for frame in theirs for value in list(frame.f_locals.values())]


def _frames() -> list[FrameType]:
    """Return the frames of every thread and task: the guard may not run in the server's own."""
    frames = list(sys._current_frames().values())
    for frame in frames:  # the list grows during the loop
        frames += [frame.f_back] if frame.f_back else []
    if asyncio := sys.modules.get("asyncio"):
        held = _variables(frames, ("asyncio.",))  # a loop's thread holds the task that it runs for
        loops = {each.get_loop() for each in held if issubclass(type(each), asyncio.Future)}
        with suppress(RuntimeError):  # this thread has no loop
            loops.add(asyncio.get_running_loop())
        for loop in loops:
            frames += [top for task in asyncio.all_tasks(loop) for top in task.get_stack(limit=1)]
    return frames


def _server_objects() -> Iterator[object]:
    """Yield the running server's variables and its app's layers. No public API exposes them."""
    found = deque(_variables(_frames(), _SERVERS))
    seen: dict[int, object] = {}
    while found and len(seen) < _MAX_OBJECTS:
        each = found.popleft()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        yield each
        links = [(each, name) for name in _LINKS]
        if type(each) is FunctionType:
            links = [(cell, "cell_contents") for cell in each.__closure__ or ()]
        for owner, name in links:
            with suppress(Exception):  # getattr would evaluate a lazy proxy
                found.appendleft(object.__getattribute__(owner, name))


def _takes_first_hop(each: object) -> bool:
    kinds = [(getattr(kind, "__module__", ""), kind.__name__) for kind in type(each).__mro__]
    return any(_REWRITERS[kind](each) for kind in kinds if kind in _REWRITERS)


def _is_stripped_by_waitress(request: Request) -> bool:
    channel = getattr(request.raw.get("waitress.client_disconnected"), "__self__", None)
    settings = getattr(channel, "adj", None)
    passed_on = getattr(settings, "trusted_proxy_headers", None) or ()
    clears = getattr(settings, "clear_untrusted_proxy_headers", False)
    return bool(clears) and "x-forwarded-for" not in passed_on


class ProxyWatch:
    """The slow paths of ``Proxies``. ``now`` gives nanoseconds."""

    def __init__(
        self, now: Callable[[], int], *, has_trust: bool, client_header: str | None = None
    ) -> None:
        self._client_header = client_header
        self._now = now
        self._has_trust = has_trust
        self._times: deque[int] = deque(maxlen=_BUSY_REQUESTS)
        self._paths: set[int] = set()

    def server_takes_first_hop(self) -> bool:
        """Whether the server trusts the first hop. Call it once: it scans every thread and task."""
        does = any(map(_takes_first_hop, _server_objects()))
        if does and not self._has_trust:
            logger().warning(_FIRST_HOP, extra=fields("proxy.first_hop"))
        return does

    def real_peer(self, receive: object) -> str | None:
        """Return the socket's peer: "" on a Unix socket, None unless ``receive`` is uvicorn's."""
        transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
        if not hasattr(transport, "get_extra_info"):
            return None
        peer = transport.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else ""

    def warn_of_untrusted_proxy(self) -> None:
        logger().warning(_UNTRUSTED, extra=fields("proxy.untrusted"))

    def note_missing_header(self, request: Request, is_first: bool) -> bool:
        """Note a trusted request that lacks its header. Return True if that led to a warning.

        ``is_first`` starts a new run of such requests.
        """
        if is_first:
            self._times.clear()
            self._paths.clear()
        now = self._now()
        self._times.append(now)
        self._paths.add(hash(request.path))
        times = tuple(self._times)  # another thread may clear them
        is_busy = len(times) == _BUSY_REQUESTS and now - times[0] < _BUSY_NANOSECONDS
        missing = f"address in {self._client_header}" if self._client_header else "X-Forwarded-For"
        if not self._client_header and _is_stripped_by_waitress(request):
            advice = _WAITRESS
        elif is_busy or len(self._paths) >= _MANY_PATHS:
            advice = _OTHER
        else:
            return False
        extra = fields("proxy.no_header", header=self._client_header or missing)
        logger().warning(_MISSING, missing, advice, extra=extra)
        return True


def build_proxies(settings: GuardSettings, now: Callable[[], int]) -> Proxies:
    trust, header = settings.trusted_proxies, settings.client_header
    watch = ProxyWatch(now, has_trust=any(trust), client_header=header)
    ranges = Networks(trust.ranges)
    return Proxies(ranges, trust.unix, trust.hops, settings.ipv6_prefix, watch, header)
