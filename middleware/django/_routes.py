"""The project's routes, read from its URLconfs: which views they lead to, with which limits."""

import dis
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest
from django.urls import URLResolver, get_resolver
from django.utils import translation

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import RequestContext
from pyguard.middleware._core.view_limits import (
    Limit,
    Placement,
    ViewLimit,
    identity_of,
    label_of,
    wrapped_views,
)
from pyguard.middleware._core.view_names import LimitTable, NameAllocator, Route, with_address
from pyguard.middleware.django import _ninja, _rest_framework

_MARK = "_pyguard_limit_"

generation = 0  # goes up when the tables are dropped, to invalidate caches
_tables: dict[object, "URLConfLimits"] = {}  # by URLconf


@receiver(setting_changed)
def _forget_tables(setting: str, **kwargs: Any) -> None:
    global generation
    if setting == "ROOT_URLCONF":
        _tables.clear()
        generation += 1


def mark(view: object, limit: Placement | Limit) -> None:
    """Record a limit on a view. A bare ``Limit`` is one that ``method_decorator`` will place.

    Each has an attribute of its own, so that ``functools.wraps`` carries all of them outwards.
    """
    setattr(view, f"{_MARK}{id(limit)}", limit)


def marks_of(view: object) -> list[Any]:
    return [mark for name, mark in getattr(view, "__dict__", {}).items() if name.startswith(_MARK)]


def method_label(view_class: type, method: Any) -> str:
    return f"{label_of(view_class)}.{method.__name__}"


def class_of(view: object) -> Any:
    """The class behind what ``as_view`` has made. REST framework's view sets call it ``cls``."""
    return getattr(view, "view_class", None) or getattr(view, "cls", None)


def preflight_refusal(request: HttpRequest, context: RequestContext) -> Refused | None:
    """Charge an apparent preflight in full if its view is a function, which runs for any method.

    Classes and Ninja answer ``OPTIONS`` themselves, and the gate judges by that answer.
    """
    view = getattr(request.resolver_match, "func", None)
    if request.method != "OPTIONS" or class_of(view) or _ninja.operations_of(view):
        return None
    return context.before_view()


def _identity(view: Any) -> Hashable:
    """A key that a view shares with its wrappers, and with the routes of its view set."""
    if not (view_class := class_of(view)):
        return identity_of(view)
    if basename := getattr(view, "initkwargs", {}).get("basename"):
        return view_class, basename
    *_, innermost = filter(class_of, wrapped_views(view))  # which may claim to wrap ``dispatch``
    return id(innermost)


def callbacks_of(
    resolver: URLResolver, prefix: str = "", module: str = ""
) -> Iterator[tuple[str, Any, str]]:
    """Each route's full pattern, its view, and the name of the module that lists it."""
    module = getattr(resolver.urlconf_module, "__name__", module)
    for entry in resolver.url_patterns:
        address = f"{prefix}{entry.pattern}"
        if isinstance(entry, URLResolver):
            yield from callbacks_of(entry, address, module)
        else:
            yield address, entry.callback, module


class URLConfLimits:
    """The limits of the views in one URLconf. ``root`` is the table of ``ROOT_URLCONF``."""

    def __init__(self, urlconf: Any, root: "URLConfLimits | None") -> None:
        callbacks = []
        # Django reports a broken URLconf, and a view's own test may have none.
        with suppress(Exception), translation.override(None):  # patterns can be translated
            callbacks = list(callbacks_of(get_resolver(urlconf)))
        routes = []
        self._origins: dict[Hashable, tuple[str, str]] = {}  # a view's label and module
        for address, callback, module in callbacks:
            for route in _routes_of(address, callback):
                routes.append(route)
                self._origins.setdefault(route.view, (route.label, module))
        self._root = root
        self._table = LimitTable(routes, NameAllocator())
        self.limits = self._table.limits
        self._names = {limit.name for limit in self.limits}
        self._covered = {(each, route.view) for route in routes for each in route.placements}
        # By limit and module. It is weak, since a view may make a limit for each request.
        self._renamed: WeakKeyDictionary[ViewLimit, dict[str, ViewLimit]] = WeakKeyDictionary()

    def find(
        self, placement: Placement, decorated: object, callback: object, context: RequestContext
    ) -> ViewLimit:
        """The limit for a ``decorated`` function, which the route's ``callback`` is or calls."""
        root, view = self._root, _identity(decorated)
        routed = None if callback is None else _identity(callback)
        if root and (routed in root._origins or (placement, view) in root._covered):
            return root.find(placement, decorated, callback, context)
        if (placement, view) not in self._covered:
            view = routed
        limit = self._table.find(placement, view, context)
        if root is None or placement.limit.named or view not in self._origins:
            return limit
        # Other URLconfs are discovered only as requests come, and names must not depend on that
        # order. So a name that another URLconf could also use gets its route's module added.
        label, module = self._origins[view]
        is_generated = "<" in placement.label  # <locals> or <lambda>
        is_own = f"{placement.label}.".startswith(f"{label}.")
        is_inherited = not is_own and (placement, view) in self._covered
        if not (is_generated or is_inherited or limit.name in root._names):
            return limit
        renamed = self._renamed.setdefault(limit, {})
        if module not in renamed:
            name, _, address = limit.name.partition("@")
            name = with_address(name, f"{module}:{address}" if address else module)
            renamed.setdefault(module, ViewLimit(placement.limit, name))
        return renamed[module]


def table_for(request: HttpRequest | None = None) -> URLConfLimits:
    urlconf = getattr(request, "urlconf", None)
    if urlconf is not None and urlconf == getattr(settings, "ROOT_URLCONF", None):
        urlconf = None
    if (table := _tables.get(urlconf)) is None:
        root = None if urlconf is None else table_for()
        table = _tables.setdefault(urlconf, URLConfLimits(urlconf, root))
    return table


def _routes_of(address: str, callback: Any) -> Iterator[Route]:
    placements = _placements_on(callback)
    if isinstance(view_class := class_of(callback), type):
        actions = getattr(callback, "actions", None) or {}
        handlers = actions.values() or getattr(view_class, "http_method_names", ())
        placements += _placements_in(view_class, ["dispatch", *sorted(handlers)], _names_in)
    yield Route(_identity(callback), address, label_of(callback), placements)
    for operation in _ninja.operations_of(callback):
        function = operation.view_func
        _ninja.check_is_limited(operation)
        yield Route(
            _identity(function),
            f"{address} {'|'.join(operation.methods)}",
            label_of(function),
            _placements_on(operation.run) + _placements_on(function),
        )


def placements_for(callback: Any, method: str) -> list[Placement]:
    """The placements that a request with this method may meet in a view, as its code shows."""
    placements = _placements_on(callback)
    if isinstance(view_class := class_of(callback), type):
        handler = (getattr(callback, "actions", None) or {}).get(method.lower(), method.lower())
        placements += _placements_in(view_class, ["dispatch", handler], _own_names_in)
    return placements


def _placements_on(view: object) -> list[Placement]:
    marks = (mark for layer in wrapped_views(view) for mark in marks_of(layer))
    return [mark for mark in marks if isinstance(mark, Placement)]


def _placements_in(
    view_class: type, names: list[str], names_in: Callable[[object], set[str]]
) -> Iterator[Placement]:
    """The placements on these methods and those that they refer to, inherited ones included."""
    for name in names:
        for base in view_class.__mro__:
            if name not in vars(base):
                continue
            method = vars(base)[name]
            if not isinstance(method, FunctionType):
                break
            for mark in (*marks_of(method), *marks_of(_rest_framework.function_under(method))):
                is_placed = isinstance(mark, Placement)
                yield mark if is_placed else mark.on(view_class, method_label(view_class, method))
            named = names_in(method)
            names += sorted(named.difference(names))
            if name not in named:  # it does not call the one that it overrides
                break


def _names_in(method: object) -> set[str]:
    functions = [layer for layer in wrapped_views(method) if isinstance(layer, FunctionType)]
    return {name for function in functions for name in function.__code__.co_names}


def _own_names_in(method: Any) -> set[str]:
    """``_names_in``, but only of ``self``: ``request.data.get`` is not the view's ``get``."""
    names = _names_in(method) & {method.__name__}  # through ``super()``
    for layer in wrapped_views(method):
        steps = dis.get_instructions(layer) if isinstance(layer, FunctionType) else ()
        for before, step in pairwise(steps):
            # From Python 3.13, one instruction may load two variables.
            loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if loaded == ("self",) and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names.add(step.argval)
    return names
