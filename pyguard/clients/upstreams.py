"""Gives each upstream a breaker and a budget of retries, while there are names to spare."""

import hashlib
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pyguard._native.budget import Budget
from pyguard._native.census import places
from pyguard.breaker import Breaker
from pyguard.config.errors import ConfigError, show
from pyguard.config.values import MAX_NAME_BYTES
from pyguard.guard import Guard
from pyguard.logs import logger

# URLs may come from clients, as a webhook's does. They must not push out the service's own names.
MAX_IN_PROCESS = 100
MAX_ON_HOST = 500

_PORTS = {"http": 80, "https": 443}


class Upstream(NamedTuple):
    breaker: Breaker
    budget: Budget


def upstream_name(url: str) -> str | None:
    """Such as ``https://example.com:443``. ``None`` for a URL that the client will reject."""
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
        self._known: dict[str, Upstream] = {}
        self._has_warned = False

    def find(self, url: str) -> Upstream | None:
        name = upstream_name(url)
        if name is None:
            return None
        if name not in self._known and (breaker := self._breaker(name)):
            # What the guard's own settings or another client have said of it stands.
            breaker._adopt(self._defaults | breaker._given)
            self._guard._manifest.note("breakers", name, breaker._given)
            self._known[name] = Upstream(breaker, Budget(breaker._record))
        return self._known.get(name)

    def _breaker(self, name: str) -> Breaker | None:
        if self._has_room_for(name):
            try:
                return self._guard.breaker(name)
            except ConfigError:  # the guard has all the names that it can hold
                pass
        if not self._has_warned:
            self._has_warned = True
            logger().warning(
                "guard %s: too many upstreams; calls to further ones get no breaker and no retries",
                show(self._guard.name),
            )
        return None

    def _has_room_for(self, name: str) -> bool:
        own = list(self._guard._roster.breakers)
        if name in own:
            return True
        if sum("://" in each for each in own) >= MAX_IN_PROCESS:
            return False
        shared = places(self._guard._attachment.host, "breaker", ())
        return name in shared or sum("://" in each for each in shared) < MAX_ON_HOST
