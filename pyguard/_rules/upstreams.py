"""The breakers that outbound calls create for their upstreams. The least used is evicted."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pyguard._native.breaker.budget import Budget
from pyguard._native.breaker.upstreams import has_record, make_room, note_use
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import Record
from pyguard._state.manifest import Manifest
from pyguard.breaker import Breaker

_FEW_UPSTREAMS = 100
_MANY_CALLS = 100


class Upstream(NamedTuple):
    breaker: Breaker
    budget: Budget


class UpstreamBreakers:
    """This process's upstream breakers. It drops those whose record the host has evicted.

    They do not count towards the guard's limit on names. ``named`` holds the breakers that do, and
    ``apply_live_config`` applies the host's live config to a breaker.
    """

    def __init__(
        self,
        attachment: Attachment,
        named: Mapping[str, Breaker],
        make_breaker: Callable[[Record], Breaker],
        apply_live_config: Callable[[Breaker], None],
    ) -> None:
        self._attachment = attachment
        self._named = named
        self._make_breaker = make_breaker
        self._apply_live_config = apply_live_config
        self._breakers: dict[str, Breaker] = {}

    def find(self, name: str, defaults: dict[str, Any], manifest: Manifest) -> Upstream | None:
        """Return what an HTTP client needs for one call, or ``None`` if there is no room.

        ``defaults`` fill in the breaker's settings that the guard and earlier clients left unset.
        """
        breaker = self.for_call(name)
        if breaker is None:
            return None
        breaker._fill_in(defaults)
        # With many upstreams a write takes a millisecond, so those seldom called are left out.
        if len(self._breakers) <= _FEW_UPSTREAMS or breaker._admitted >= _MANY_CALLS:
            manifest.note("breakers", name, breaker._given)
        return Upstream(breaker, Budget(breaker._record))

    def for_call(self, name: str) -> Breaker | None:
        """Return the upstream's breaker, or ``None`` if no other can be evicted to make room."""
        if name in self._named:
            return self._named.get(name)
        breaker = self._breakers.get(name)
        if breaker is None or not has_record(breaker._record):
            if not make_room(self._attachment, name):
                return None
            for other in self.breakers():
                if not has_record(other._record):
                    self._breakers.pop(other.name, None)
            new = self._make_breaker(Record(self._attachment, "breaker", name))
            breaker = self._breakers.setdefault(name, new)
            self._apply_live_config(breaker)
        note_use(breaker._record)
        return breaker

    def get(self, name: str) -> Breaker | None:
        return self._breakers.get(name)

    def breakers(self) -> list[Breaker]:
        return list(self._breakers.values())

    def placed(self) -> list[Breaker]:
        """Return the breakers that still have a record. Reading any other would reallocate it."""
        return [breaker for breaker in self.breakers() if has_record(breaker._record)]
