"""Finds the limits of each route of a FastAPI or Starlette app, and the route of a request."""

import dis
import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.routing import Match

from pyguard._native.gate.gate import RequestContext
from pyguard.guard import Guard
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.view_limits import Limit, Placement, ViewLimit, label_of
from pyguard.middleware._core.view_names import LimitTable, NameAllocator, Route

DECORATORS = "_pyguard_limits"  # an attribute of an endpoint: its limits, from the bottom up
_ROUTES = "_pyguard_routes"  # an attribute of the outermost router, so it is freed with the app
_NO_ROUTE = "pyguard.middleware.fastapi.limit.<locals>.check"  # a stored name: never change it
_MAX_CHOICES = 100  # values searched in a dict, such as one with a limit for each plan
# Each guard's table for requests with no known route. All its apps share that table's allocator.
_unrouted: weakref.WeakKeyDictionary[Guard, LimitTable] = weakref.WeakKeyDictionary()


class Dependency(partial[Awaitable[None]]):
    """A limit as a dependency. FastAPI unwraps a partial to see that it must await the call."""

    limit: Limit


class _Entry(NamedTuple):
    number: int | None
    app: object  # the mounted app that it is in, if any
    route: Any
    label: str
    declared: list[Limit]  # these apply to every request, unlike awaited limits


def find_limit(limit: Limit, scope: Raw, context: RequestContext) -> ViewLimit | None:
    """The named limit for this request's route, or ``None`` for an overridden default."""
    if limit.named and not limit.is_default:
        return limit.named
    try:
        its, declared = getattr(scope["router"], _ROUTES).found[limit, id(scope["endpoint"])]
    except (KeyError, AttributeError):
        return _search(limit, scope, context)
    return None if declared and _is_overridden(declared, scope) else its


def _search(limit: Limit, scope: Raw, context: RequestContext) -> ViewLimit | None:
    routes, entry = _find_route(scope, context.adapter.guard)
    table = _unrouted_of(context.adapter.guard) if routes is None else routes.table
    own = [each for each in entry.declared if limit.is_default and not each.is_default]
    placement = _place(limit, entry)
    is_only_route = routes is not None and len(routes.by_endpoint[id(entry.route.endpoint)]) == 1
    if routes and is_only_route and (its := table.listed(placement, entry.number)):
        routes.found[limit, id(entry.route.endpoint)] = its, own
    return None if _is_overridden(own, scope) else table.find(placement, entry.number, context)


def _is_overridden(declared: list[Limit], scope: Raw) -> bool:
    method, is_socket = scope.get("method", "GET"), scope["type"] == "websocket"
    return _overrides_defaults(declared, method, is_socket=is_socket)


def limits_for(route: Any, method: str) -> list[Limit]:
    """The limits that a request to a route may meet, as far as its code shows."""
    limits, declared = _limits_on(route)
    is_overridden = _overrides_defaults(declared, method)
    return [limit for limit in limits if not (limit.is_default and is_overridden)]


def _overrides_defaults(declared: list[Limit], method: str, *, is_socket: bool = False) -> bool:
    own = (each for each in declared if not each.is_default)
    return any(each.overrides(method, is_socket=is_socket) for each in own)


def register_limits(app: Starlette, scope: Raw, guard: Guard) -> None:
    """Register every route's limits, so that the command lists those that have had no request."""
    root = scope.get("router") or app.router  # the outermost, as in `_find_route`
    if (routes := getattr(root, _ROUTES, None)) is None:
        setattr(root, _ROUTES, routes := _RouteIndex(root, _unrouted_of(guard).allocator))
    for limit in routes.table.limits:
        limit.view_rule_in(guard)


def _find_route(scope: Raw, guard: Guard) -> tuple["_RouteIndex | None", _Entry]:
    endpoint = scope.get("endpoint")
    # The outermost router, and else the innermost app: a mount may hide what is in it.
    roots = [root for root in (scope.get("router"), scope.get("app")) if hasattr(root, "routes")]
    for is_fresh in (False, True) if endpoint else (False,):  # routes may be added at any time
        for root in roots:
            routes: _RouteIndex | None = getattr(root, _ROUTES, None)
            if routes is None or (is_fresh and not routes.is_current(root)):
                setattr(root, _ROUTES, routes := _RouteIndex(root, _unrouted_of(guard).allocator))
            if entries := routes.by_endpoint.get(id(endpoint)):
                return routes, entries[0] if len(entries) == 1 else _match(entries, scope)
    label = label_of(endpoint) if endpoint else _NO_ROUTE
    return None, _Entry(None, None, None, label, [])


def _unrouted_of(guard: Guard) -> LimitTable:
    return _unrouted.get(guard) or _unrouted.setdefault(guard, LimitTable((), NameAllocator()))


def _match(entries: list[_Entry], scope: Raw) -> _Entry:
    """Pick the request's route, for a function with several or a router included twice."""
    mounted = [entry for entry in entries if entry.app is scope.get("app")]
    entries = mounted or [entry for entry in entries if entry.app is None] or entries
    return next((it for it in entries if it.route.matches(scope)[0] is Match.FULL), entries[0])


def _place(limit: Limit, entry: _Entry) -> Placement:
    return limit.on(
        entry.route and entry.route.endpoint, "default" if limit.is_default else entry.label
    )


class _RouteIndex:
    """The routes under one router and its mounts, by endpoint, with their limits."""

    def __init__(self, root: Any, allocator: NameAllocator) -> None:
        self.by_endpoint: defaultdict[int, list[_Entry]] = defaultdict(list)
        # By limit and endpoint, what `_search` has found, and the limits that may override it.
        self.found: dict[tuple[Limit, int], tuple[ViewLimit, list[Limit]]] = {}
        routes = []
        for number, (app, address, route) in enumerate(walk_routes(root)):
            limits, declared = _limits_on(route)
            entry = _Entry(number, app, route, label_of(route.endpoint), declared)
            self.by_endpoint[id(route.endpoint)].append(entry)
            routes.append(Route(number, address, entry.label, [_place(it, entry) for it in limits]))
        self._size = len(routes)
        self.table = LimitTable(routes, allocator)

    def is_current(self, root: Any) -> bool:
        return self._size == sum(1 for _ in walk_routes(root))


def walk_routes(
    router: Any, app: object = None, prefix: str = ""
) -> Iterator[tuple[object, str, Any]]:
    """Yield the mounted app, the address and the route, for each route with an endpoint."""
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(router.routes):
        path = prefix + (getattr(route, "path", None) or getattr(route, "host", ""))
        if getattr(route, "endpoint", None) is not None:
            methods = ",".join(sorted({*(getattr(route, "methods", None) or ())} - {"HEAD"}))
            yield app, f"{methods}:{path}", route
            continue
        for inner in layers(getattr(route, "app", None)):
            if hasattr(inner, "routes"):
                yield from walk_routes(inner, inner if isinstance(inner, Starlette) else app, path)
                break


def _limits_on(route: Any) -> tuple[list[Limit], list[Limit]]:
    """All of a route's limits, and those of them that are its dependencies or decorators."""
    calls = [*_dependencies(getattr(route, "dependant", None)), route.endpoint]
    limits = [limit for call in calls for limit in _limits_of(call)]
    return limits, [limit for call in calls for limit in _declared_by(call)]


def _dependencies(dependant: Any) -> Iterator[Any]:
    """Yield a route's dependencies in the order in which FastAPI runs them."""
    for each in getattr(dependant, "dependencies", ()):
        yield from _dependencies(each)
        yield each.call


def _declared_by(call: Any) -> Iterable[Limit]:
    if isinstance(call, Dependency):
        return [call.limit]
    limits = getattr(call, DECORATORS, ())
    return limits if type(limits) is tuple else ()  # a proxy object can make up attributes


def _limits_of(call: Any) -> Iterator[Limit]:
    for each in vars(call).values() if isinstance(call, type) else [call]:
        if each is call or inspect.isfunction(each):  # a class's other attributes may be lazy
            yield from _declared_by(each)
        if not issubclass(type(each), Dependency):
            yield from _awaited(each)


def _awaited(endpoint: Any) -> Iterator[Limit]:
    """The limits that an endpoint's code refers to, in order. A request may await only some."""
    with suppress(AttributeError, ValueError):  # it is no function, or has an empty variable
        if not inspect.iscoroutinefunction(endpoint):
            return
        function = inspect.unwrap(endpoint)
        code, cells = function.__code__, function.__closure__ or ()
        visible = {name: function.__globals__.get(name) for name in code.co_names}
        visible |= zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True)
        held = {name: limits for name, it in visible.items() if (limits := _limits_in(it))}
        # Only if there are any: a large app's code takes seconds to disassemble.
        for step in dis.get_instructions(code) if held else ():
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                yield from held.get(step.argval, ())


def _limits_in(value: Any) -> list[Limit]:
    items = list(islice(value.values(), _MAX_CHOICES)) if type(value) is dict else [value]
    return [item.limit for item in items if issubclass(type(item), Dependency)]
