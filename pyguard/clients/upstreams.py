"""Gives each upstream a breaker and a budget of retries."""

import hashlib
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pyguard._native.breaker.budget import Budget
from pyguard._runtime.logs import logger
from pyguard.breaker import Breaker
from pyguard.config.errors import show
from pyguard.config.values import MAX_NAME_BYTES
from pyguard.guard import Guard, parts_of

_FEW_UPSTREAMS = 100
_MANY_CALLS = 100
_PORTS = {"http": 80, "https": 443}


class Upstream(NamedTuple):
    breaker: Breaker
    budget: Budget


def upstream_name(url: str) -> str | None:
    """Return a name such as ``https://example.com:443``, or ``None`` for an invalid URL."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return None
    if not host or not port:
        return None
    host = f"[{host}]" if ":" in host else host.removesuffix(".")
    name = f"{parts.scheme}://{host}:{port}".encode("ascii", "backslashreplace")
    if len(name) > MAX_NAME_BYTES:
        name = name[: MAX_NAME_BYTES - 17] + b"~" + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode()


class Upstreams:
    def __init__(self, guard: Guard, defaults: dict[str, Any]) -> None:
        self._guard = guard
        self._defaults = defaults
        self._has_warned = False

    def find(self, url: str) -> Upstream | None:
        name = upstream_name(url)
        if name is None:
            return None
        upstreams = parts_of(self._guard).registry.upstreams
        breaker = upstreams.for_call(name)
        if breaker is None:
            self._warn()
            return None
        # What the guard's own settings or another client have said of it stands.
        if not self._defaults.keys() <= breaker._given.keys():
            breaker._adopt(self._defaults | breaker._given)
        # A note takes a millisecond once there are many, so hosts that are seldom called get none.
        if upstreams.count() <= _FEW_UPSTREAMS or breaker._admitted >= _MANY_CALLS:
            parts_of(self._guard).manifest.note("breakers", name, breaker._given)
        return Upstream(breaker, Budget(breaker._record))

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger().warning(
                "guard %s: too many upstreams are open or busy; "
                "until one can be evicted, calls to further ones get no breaker and no retries",
                show(self._guard.name),
            )
