"""The limits of views, the same under every framework: their names, their users, their permits."""

import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from uuid import UUID

from pyguard import waiting
from pyguard._native.gate import VISIT, Gate, Visit
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard._native.request import Request
from pyguard.config import values
from pyguard.config.errors import ConfigError, show
from pyguard.config.keys import parse_key
from pyguard.config.published import VIEW, outline
from pyguard.config.rule import Rule, check_suits_a_view
from pyguard.guard import Guard
from pyguard.logs import Unusable, logger
from pyguard.middleware._front import excuse, watch_input
from pyguard.roster import Seat
from pyguard.spellings import speller

View = Callable[..., Any]
RateSetting = str | Callable[[Request], str | None] | None
FindParams = Callable[[Request], Mapping[str, object]]  # what the router read from the path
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


def _from_route(key: object, find_params: FindParams) -> object:
    """A ``"param:N"`` as a callable, since a view has its route's parameters and no pattern."""
    try:
        source, name, _ = parse_key(key)
    except ValueError:  # the rule will explain
        return key
    if source != "param" or (spell := speller(source)) is None:
        return key

    def find(request: Request) -> object:
        params = find_params(request)
        if name not in params:
            raise Unusable(f"found no parameter {show(name)} in the route")
        return spell(params[name]) if isinstance(params[name], str) else params[name]

    return find


def _traits(value: Any, depth: int) -> object:
    """Tells callables apart by their code and the text in them, but not from their own remakes."""
    if isinstance(value, str) or not depth:
        return value if depth else None
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has yet to be assigned
                cells.append(cell.cell_contents)
        parts = [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return value.__code__, _traits(parts, depth)
    if isinstance(value, partial):
        return _traits([value.func, *value.args, *value.keywords.values()], depth)
    if isinstance(value, MethodType):
        return _traits(value.__func__, depth)
    if isinstance(value, list | tuple):
        wanted = (str, FunctionType, MethodType, partial, tuple)
        return [_traits(each, depth - 1) for each in value if issubclass(type(each), wanted)]
    return None


def _essence(rule: Rule) -> object:
    """Equal for a limit that an app factory makes again, and for no other."""
    parts = (rule.rate, rule.when, rule.cost, rule.charge_when, *values.several(rule.key))
    inside = [(part, *getattr(part, "__dict__", {}).values()) for part in parts if callable(part)]
    return outline(rule), [_traits(each, 6) for each in inside]


def label_of(view: Any) -> str:
    if getattr(view, "__name__", "") == "view":
        view = getattr(view, "view_class", view)
    name = getattr(view, "__name__", type(view).__name__)
    qualified = getattr(view, "__qualname__", name)
    # as_view() and the like rename what they make, but leave their own qualified name on it.
    return f"{view.__module__}.{qualified if qualified.endswith(name) else name}"


class Limit:
    """A rule's settings, before it is known which views they are for."""

    def __init__(
        self, rate: RateSetting, settings: Mapping[str, Any], names: Names, find_params: FindParams
    ) -> None:
        self._settings = {"rate": rate, **settings}
        self.name: str | None = self._settings.pop("name", None)
        keys = values.several(self._settings.get("key", ()))
        self.needs_user = "user" in keys
        found = [_user_key if key == "user" else key for key in keys]
        if self._settings.get("path") is None:
            found = [_from_route(key, find_params) for key in found]
        if found != keys:
            self._settings["key"] = found
        caller = sys._getframe(2)
        place = f"{caller.f_globals.get('__name__')}:{caller.f_lineno}"[-_LONGEST // 4 :]
        self.rule = Rule(f"{VIEW}{place}" if self.name is None else self.name, **self._settings)
        check_suits_a_view(self.rule)
        # An app factory makes the same limit again and again, and it keeps its name.
        self._identity = (caller.f_code, caller.f_lasti, _essence(self.rule))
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
        # A request meets each once. The name alone would let one limit hide a different one.
        self.identity = (rule.name, _essence(rule))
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
        return visit.meet(self.identity, seat.rules)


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
