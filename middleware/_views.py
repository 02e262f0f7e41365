"""The limits of views, the same under every framework: their names, their users, their permits."""

import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from pyguard import waiting
from pyguard._native.gate import VISIT, Gate, Visit
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard._native.request import Request
from pyguard.config import values
from pyguard.config.errors import ConfigError
from pyguard.config.published import VIEW, outline
from pyguard.config.rule import Rule
from pyguard.guard import Guard
from pyguard.logs import Unusable, logger
from pyguard.middleware._front import excuse, watch_input
from pyguard.roster import Seat

View = Callable[..., Any]
RateSetting = str | Callable[[Request], str | None] | None
Names = dict[str, list[object]]  # for each default name, the limits that it has been given to

EXEMPT = "_pyguard_exempt"  # an attribute of a view, which functools.wraps carries outwards
_LONGEST = values.MAX_NAME_BYTES - len(VIEW) - len("#1000")


def native_request(request: Request) -> Any:
    """The framework's own request, for the callables of a view's limit.

    key=lambda request: native_request(request).POST.get("email", "").lower()
    """
    native = request.raw[VISIT].native
    if native is None:
        raise Unusable("called native_request, which only the limit of a view can")
    return native


def _user_key(request: Request) -> object:
    """``None``, and so the address, for somebody who is not logged in."""
    user = request.raw[VISIT].user
    if user is None or isinstance(user, str | bytes | int | UUID):
        return user
    if not getattr(user, "is_authenticated", True):
        return None
    if hasattr(user, "get_id"):
        return user.get_id()
    for field in ("pk", "id", "sub", "username", "identity"):
        with suppress(AttributeError, NotImplementedError):
            if (found := getattr(user, field)) is not None:
                return found
        with suppress(LookupError, TypeError):
            if (found := user[field]) is not None:
                return found
    raise Unusable(f'"user" found no id in a {type(user).__name__}')


def label_of(view: Any) -> str:
    if getattr(view, "__name__", "") == "view":
        view = getattr(view, "view_class", view)
    name = getattr(view, "__name__", type(view).__name__)
    qualified = getattr(view, "__qualname__", name)
    # as_view() and the like rename what they make, but leave their own qualified name on it.
    return f"{view.__module__}.{qualified if qualified.endswith(name) else name}"


class Limit:
    """A rule's settings, before it is known which views they are for."""

    def __init__(self, rate: RateSetting, settings: Mapping[str, Any], names: Names) -> None:
        self._settings = {"rate": rate, **settings}
        self.name: str | None = self._settings.pop("name", None)
        keys = values.several(self._settings.get("key", ()))
        self.needs_user = "user" in keys
        if self.needs_user:
            self._settings["key"] = [_user_key if key == "user" else key for key in keys]
        caller = sys._getframe(2)
        place = f"{caller.f_globals.get('__name__')}:{caller.f_lineno}"[-_LONGEST // 4 :]
        self.rule = Rule(f"{VIEW}{place}" if self.name is None else self.name, **self._settings)
        # An app factory makes the same limit again and again, and it keeps its name.
        self._identity = (caller.f_code, caller.f_lasti, outline(self.rule))
        self._names = names
        self._placed: dict[str, ViewLimit] = {}
        parts = (self.rule.rate, self.rule.when, self.rule.cost, *values.several(self.rule.key))
        self.is_late = any(map(callable, parts))

    def on(self, label: str) -> "ViewLimit":
        if label not in self._placed:
            rule = self.rule
            if self.name is None:
                base = label.encode()[-_LONGEST:].decode(errors="ignore")
                taken = self._names.setdefault(base, [])
                if self._identity not in taken:
                    taken.append(self._identity)
                number = taken.index(self._identity) + 1
                rule = Rule(VIEW + base + (f"#{number}" if number > 1 else ""), **self._settings)
            self._placed[label] = ViewLimit(rule, self.needs_user, self.is_late)
        return self._placed[label]


class ViewLimit:
    """One limit on one view. It answers to the guard that its request came through.

    It ``is_late`` if it has callables, which may need what authentication has found.
    """

    def __init__(self, rule: Rule, needs_user: bool, is_late: bool) -> None:
        self.name = rule.name
        self.rule = rule
        self.needs_user = needs_user
        self.is_late = is_late
        self._seats: weakref.WeakKeyDictionary[Guard, Seat] = weakref.WeakKeyDictionary()
        self._latest: tuple[Gate | None, Any] = (None, None)

    def register(self, guard: Guard) -> None:
        """At start-up. Raises ``ConfigError``."""
        guard._roster.check_view(self.rule)
        if guard not in self._seats:
            self._seats[guard] = guard._roster.seat(self.rule)

    def seat_in(self, guard: Guard) -> Seat:
        """Once requests are being served, when a mistake must neither fail them nor lift it."""
        if guard not in self._seats:
            try:
                self.register(guard)
            except ConfigError as error:
                logger().error("%s", error)
                self._seats[guard] = guard._roster.seat(self.rule)
        return self._seats[guard]

    def check(self, visit: Visit, native: object = None) -> Refused | None:
        permit = self._enter(visit, native)
        if permit is None:
            return None
        if permit.waiting:
            waiting.wait(permit)
        return _verdict(permit) if permit.has_breaker or permit.refusal else None

    async def check_async(self, visit: Visit, native: object = None) -> Refused | None:
        permit = self._enter(visit, native)
        if permit is None:
            return None
        if permit.waiting:
            await waiting.wait_async(permit)
        return _verdict(permit) if permit.has_breaker or permit.refusal else None

    def _enter(self, visit: Visit, native: object) -> Permit | None:
        gate, seat = self._latest
        if gate is not visit.gate:
            seat = self.seat_in(visit.front.guard)
            self._latest = visit.gate, seat
        visit.native = native
        return visit.meet(self.name, seat.rules)


def _verdict(permit: Permit) -> Refused | None:
    if permit.refusal is None:
        watch_input(permit.request.raw)
    else:
        excuse(permit.request.raw)
    return permit.refusal


class ExemptViews:
    """Remembers which requests lead to exempt views. Clients choose the keys, so it is bounded."""

    _MOST, _LONGEST = 2048, 512

    def __init__(self) -> None:
        self.known: dict[tuple[object, ...], bool] = {}

    def remember(self, key: tuple[object, ...], is_exempt: bool) -> bool:
        if sum(len(part) for part in key if isinstance(part, str)) <= self._LONGEST:
            if len(self.known) >= self._MOST:
                self.known.clear()
            self.known[key] = is_exempt
        return is_exempt
