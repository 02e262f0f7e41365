"""The limits of views, the same under every framework.

A ``Limit`` is the settings given to a decorator. Put on a view, it is a ``Placement``. Once the
app's routes are known, ``view_names.py`` names it for each view that it covers: a ``ViewLimit``.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from pyguard._native.adapters.views import ViewCheck
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import RequestContext
from pyguard._native.gate.permit import Permit
from pyguard._native.http.methods import WEBSOCKET
from pyguard._rules.registry import ViewRule
from pyguard._runtime.logs import fields, logger
from pyguard.config import values
from pyguard.config.errors import ConfigError, read
from pyguard.config.published import VIEW, outline
from pyguard.config.rule import RateSetting, Rule, check_adaptive, check_view_rule
from pyguard.guard import Guard, parts_of
from pyguard.middleware._core.errors import excuse, watch_input
from pyguard.middleware._core.view_keys import FindParams, route_key, user_key

View = Callable[..., Any]

_serials = itertools.count()


def wrapped_views(view: object) -> Iterator[Any]:
    """A view and what it wraps, from the outside in, as far as ``wraps`` and ``partial`` show."""
    for _ in range(100):  # a proxy object can make up attributes without end
        if view is None:
            return
        yield view
        view = getattr(view, "__wrapped__", view.func if isinstance(view, partial) else None)


def identity_of(view: object) -> Hashable:
    """A key that a view shares with its wrappers. Each partial or bound method has its own."""
    each = view
    for each in wrapped_views(view):
        if isinstance(each, MethodType):  # each attribute access creates a new object
            return id(each.__self__), id(each.__func__)
        if isinstance(each, partial):
            break
    return id(each)


def label_of(view: Any) -> str:
    """The module and qualified name of a view, from which its limits get their default names."""
    if getattr(view, "__name__", "") == "view":
        view = getattr(view, "view_class", view)
    name = getattr(view, "__name__", type(view).__name__)
    qualified = getattr(view, "__qualname__", name)
    # as_view() and the like rename what they make, but leave their own qualified name on it.
    return f"{view.__module__}.{qualified if qualified.endswith(name) else name}"


def _comparable(value: object) -> object:
    """A setting in comparable form: a function without closure or defaults is just its code."""
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if isinstance(value, FunctionType) and not (
        value.__closure__ or value.__defaults__ or value.__kwdefaults__
    ):
        return value.__code__
    return value


def _wrapped(value: Any, wrap: Callable[[View], View]) -> object:
    if isinstance(value, list | tuple):
        return [_wrapped(each, wrap) for each in value]
    return wrap(value) if callable(value) else value


class Limit:
    """A rule's settings, before it is known which views they are for. Raises ``ConfigError``.

    A limit ``is_late`` if it has callables, which may need to run after authentication. Limits with
    equal ``outline`` differ at most in their callables; those with equal ``effect`` are the same.
    ``wrap`` is applied to each setting that is a callable of the request. A limit that
    ``is_default`` is for the views that have no limit of their own.
    """

    def __init__(
        self,
        rate: RateSetting,
        settings: Mapping[str, Any],
        find_params: FindParams,
        wrap: Callable[[View], View] | None = None,
        *,
        is_default: bool = False,
        overrides: bool = True,
    ) -> None:
        self.is_default = is_default
        self._overrides = read("limit", "override_defaults", overrides, values.flag)
        self._settings = {"rate": rate, **settings}
        self.name: str | None = self._settings.pop("name", None)
        self.effect = {name: _comparable(value) for name, value in self._settings.items()}
        keys = values.as_list(self._settings.get("key", ()))
        self.needs_user = "user" in keys
        found = [user_key if key == "user" else key for key in keys]
        if self._settings.get("path") is None:
            found = [route_key(key, find_params) for key in found]
        if found != keys:
            self._settings["key"] = found
        rule = self.checked_rule = self.rule(VIEW if self.name is None else self.name)
        check_view_rule(rule)
        self.outline = outline(rule)
        self.is_late = any(map(callable, (rule.rate, rule.when, rule.cost, *found)))
        if wrap is not None:  # after the rule has checked their signatures
            for setting in {"rate", "when", "cost", "key"} & self._settings.keys():
                self._settings[setting] = _wrapped(self._settings[setting], wrap)
        self.named = None if self.name is None else ViewLimit(self, self.name)
        self._placements: dict[str, Placement] = {}

    def rule(self, name: str) -> Rule:
        return Rule(name, **self._settings)

    def overrides(self, method: str, *, is_socket: bool = False) -> bool:
        """Whether this limit replaces the default limits, for a request with this method.

        ``is_socket`` must come from the server. A client's claim would let it choose its limit.
        """
        methods = self.checked_rule._parsed.methods
        has_method = method in methods and method != WEBSOCKET
        matches = not methods or has_method or (is_socket and WEBSOCKET in methods)
        return self._overrides and matches and not self.checked_rule.shadow

    def register(self, guard: Guard) -> None:
        """Check the limit at start-up, and register it if it has a name. Raises ``ConfigError``."""
        if self.named is None:
            check_adaptive(
                [self.checked_rule], has_overload=parts_of(guard).settings.overload is not None
            )
        else:
            self.named.register(guard)

    def on(self, view: object, label: str | None = None) -> "Placement":
        """This limit's placement on a view. Cached by label, so each request may call it."""
        label = label_of(view) if label is None else label
        if label not in self._placements:
            self._placements.setdefault(label, Placement(self, label, view))
        return self._placements[label]


class Placement:
    """A limit on the views of one label. ``serial`` is its place in the order of decoration."""

    def __init__(self, limit: Limit, label: str, view: object) -> None:
        self.limit = limit
        self.label = label
        self.serial = next(_serials)
        *_, function = view, *wrapped_views(view)
        is_class = hasattr(view, "view_class") or hasattr(view, "cls")
        self.function = id(function)
        self.code = None if is_class else getattr(function, "__code__", None)


class ViewLimit(ViewCheck):
    """A limit with its final name. It applies through whichever guard admitted the request."""

    def __init__(self, limit: Limit, name: str) -> None:
        self.name = name
        self.rule = limit.rule(name)
        self.needs_user = limit.needs_user
        self.is_late = limit.is_late
        # A request is checked once for each identity. The name alone could hide a different limit.
        given = self.rule._given()  # so that ``cost=1`` equals no cost
        self.identity = (name, {each: its for each, its in limit.effect.items() if each in given})
        self._view_rules: WeakKeyDictionary[Guard, ViewRule] = WeakKeyDictionary()

    def register(self, guard: Guard) -> None:
        """Add the limit to a guard's registry at start-up. Raises ``ConfigError``."""
        parts_of(guard).registry.check_view(self.rule)
        if guard not in self._view_rules:
            self._view_rules[guard] = parts_of(guard).registry.add_view_rule(self.rule)

    def view_rule_in(self, guard: Guard) -> ViewRule:
        """Register while serving. A mistake is logged, and the limit still applies."""
        if guard not in self._view_rules:
            try:
                self.register(guard)
            except ConfigError as error:
                extra = fields("view.bad_limit", guard=guard.name, rule=self.name, error=str(error))
                logger().error("%s", error, extra=extra)
                self._view_rules[guard] = parts_of(guard).registry.add_view_rule(self.rule)
        return self._view_rules[guard]

    async def check_async(self, context: RequestContext, native: object = None) -> Refused | None:
        rest = self.start_check(context, native)
        return None if rest is None else await rest

    def _settle(self, context: RequestContext, permit: Permit) -> Refused | None:
        if permit.waiting:
            context.adapter.wait(permit)
        return _refusal_of(permit) if permit.has_breaker or permit.refusal else None

    async def _settle_async(self, context: RequestContext, permit: Permit) -> Refused | None:
        if permit.waiting:
            await context.adapter.wait_async(permit)
        return _refusal_of(permit) if permit.has_breaker or permit.refusal else None


def _refusal_of(permit: Permit) -> Refused | None:
    if permit.refusal is None:
        watch_input(permit.request.raw)
    else:
        excuse(permit.request.raw)
    return permit.refusal
