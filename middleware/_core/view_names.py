"""The default names of view limits, which are the names of their buckets.

A name is ``view:`` and the view's label. Further limits of one label are ``#2``, ``#3``, in the
order of decoration. Where one limit covers several views (subclasses, or functions that a loop has
made and limited alike), all but the first get ``@address`` after that name.

Only the views that an app routes to are counted, and all at once. So a name depends neither on the
order of requests nor on how often an app factory has run.
"""

import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from pyguard._native.gate.gate import RequestContext
from pyguard.config import values
from pyguard.config.published import VIEW
from pyguard.middleware._core.view_limits import Placement, ViewLimit

Family = dict[Hashable, Placement]  # the placements that share one number, by view

_LONGEST_LABEL = values.MAX_NAME_BYTES - len(VIEW) - len("#1000")


class Route(NamedTuple):
    """An entry in an app's routing table. Routes with one ``view`` share their buckets."""

    view: Hashable
    address: str  # the same in every process: an endpoint, or a URL pattern
    label: str
    placements: Sequence[Placement]


class NameAllocator:
    """Gives out each label's ``#N`` names. Apps share a name only for equal settings."""

    def __init__(self) -> None:
        self._outlines: dict[str, object] = {}  # by name

    def free_name(self, placement: Placement, taken: set[str]) -> str:
        """The first name that suits the placement's settings and is not ``taken``."""
        label = placement.label.encode()[-_LONGEST_LABEL:].decode(errors="ignore")
        name, number, wanted = f"{VIEW}{label}", 1, placement.limit.outline
        while self._outlines.setdefault(name, wanted) != wanted or name in taken:
            number += 1
            name = f"{VIEW}{label}#{number}"
        return name


class _AnySettings:
    """In a limit's identity, it matches the settings of any limit."""

    def __eq__(self, other: object) -> bool:
        return True


class LimitTable:
    """The limits of one app's views, named from all of its routes."""

    def __init__(self, routes: Iterable[Route], allocator: NameAllocator) -> None:
        self.allocator = allocator
        self._addresses: dict[Hashable, str] = {}
        self._limits: dict[tuple[Placement, Hashable], ViewLimit] = {}
        self._firsts: dict[Placement, ViewLimit] = {}
        self._names: set[str] = set()
        self._unlisted: weakref.WeakKeyDictionary[Placement, dict[Hashable, ViewLimit]]
        self._unlisted = weakref.WeakKeyDictionary()
        self._labels: dict[Hashable, str] = {}
        covered: defaultdict[Placement, dict[Hashable, None]] = defaultdict(dict)
        for view, address, label, placements in routes:
            self._addresses[view] = min(address, self._addresses.get(view, address))
            self._labels[view] = label
            for placement in placements:
                if placement.limit.named is None:
                    covered[placement][view] = None
        self._views_by_label: Counter[object] = Counter(self._labels.values())
        for family in _families(covered):
            self._name_family(family)
        # Without default limits, which may be very many.
        self.limits = [it for (its, _), it in self._limits.items() if not its.limit.is_default]

    def listed(self, placement: Placement, view: Hashable) -> ViewLimit | None:
        """The limit that the routes give a placement. A view that calls another gets its limit."""
        limit = placement.limit.named or self._limits.get((placement, view))
        return limit or self._firsts.get(placement)

    def find(self, placement: Placement, view: Hashable, context: RequestContext) -> ViewLimit:
        """The limit for a request to ``view``, even if no route showed the placement."""
        return self.listed(placement, view) or self._find_unlisted(placement, view, context)

    def _name_family(self, family: Family) -> None:
        first = next(iter(family.values()))
        shared = self.allocator.free_name(first, self._names)
        if first.limit.is_default:  # so that a new route takes over no other's name
            self._names.add(shared)

        def rank(view: Hashable) -> tuple[bool, str]:
            """The class that the limit is written on comes before its subclasses."""
            is_subclass = not f"{first.label}.".startswith(f"{self._labels[view]}.")
            return is_subclass, self._addresses[view]

        for view in sorted(family, key=rank):
            name, address = shared, self._addresses[view]
            while name in self._names:
                name, address = with_address(shared, address), f"{address}+"
            self._names.add(name)
            limit = self._limits[family[view], view] = ViewLimit(family[view].limit, name)
            self._firsts.setdefault(family[view], limit)

    def _find_unlisted(
        self, placement: Placement, view: Hashable, context: RequestContext
    ) -> ViewLimit:
        """Name a limit that no route shows: a decorator hides it, or the view calls or creates it.

        The name depends on its settings, and on which limits the request has already passed.
        """
        label = self._labels.get(view)
        has_lookalikes = self._views_by_label[label] > 1 and (
            placement.label == label or "<" in placement.label  # <locals> or <lambda>
        )
        address = self._addresses[view] if has_lookalikes else None
        known = self._unlisted.setdefault(placement, {})
        if address not in known:
            taken = set(self._names)
            while True:
                taken.add(name := self.allocator.free_name(placement, taken))
                name = name if address is None else with_address(name, address)
                if not context.has_applied((name, _AnySettings())):
                    break
            known.setdefault(address, ViewLimit(placement.limit, name))
        return known[address]


def _families(covered: dict[Placement, dict[Hashable, None]]) -> list[Family]:
    """Group the placements that share a ``#N``: equal limits on copies of one function."""
    families: list[Family] = []
    by_code: defaultdict[object, list[tuple[Placement, Family]]] = defaultdict(list)
    for placement in sorted(covered, key=lambda each: each.serial):
        views = covered[placement]
        candidates = by_code[placement.label, id(placement.code or placement)]
        for first, family in candidates:
            is_copy = first.function != placement.function and family.keys().isdisjoint(views)
            if is_copy and first.limit.effect == placement.limit.effect:
                break
        else:
            families.append(family := {})
            candidates.append((placement, family))
        family.update(dict.fromkeys(views, placement))
    return families


def with_address(name: str, address: str) -> str:
    """Add ``@address`` to a name. A rule published for the name before the ``@`` still applies."""
    full = f"{name}@{address.replace('@', '%40')}".encode(errors="backslashreplace")
    if len(full) <= values.MAX_NAME_BYTES:
        return full.decode()
    return f"{full[: values.MAX_NAME_BYTES - 9].decode(errors='ignore')}~{zlib.crc32(full):08x}"
