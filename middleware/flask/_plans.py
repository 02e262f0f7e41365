"""Plans: the limits and exemptions that apply to each endpoint and method."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from flask import Flask

from pyguard.middleware._core.view_limits import Placement, ViewLimit, identity_of, label_of
from pyguard.middleware._core.view_names import LimitTable, Route
from pyguard.middleware.flask._marks import MARK_FOR, MARKED_BY, Mark, Marks, carried_by

Scope = tuple[str, list[Mark]]  # the app ("") or a registered blueprint: its name and its marks

_MAX_PLANS = 10_000  # a route may accept any method that a client makes up


class Plan(NamedTuple):
    view: Hashable
    is_exempt: bool = False
    early: Mapping[Placement, ViewLimit] = {}  # before any hook of the app
    late: tuple[tuple[Placement, ViewLimit], ...] = ()  # after the hooks, if no wrapper checks them


class Plans:
    """The plans of one app, from its routes and marks at the time of construction."""

    def __init__(self, app: Flask, marks: list[Marks]) -> None:
        self._app = app
        self._marks = marks
        self._on_classes: dict[type | None, list[Mark]] = {}
        self._in_scopes = {name: self._on(each) for name, each in app.blueprints.items()}
        self._size = len(app.view_functions)
        self._methods: defaultdict[str, set[str]] = defaultdict(set)
        self.late_scopes: set[str | None] = set()  # blueprints, or None, that need a last hook
        for rule in app.url_map.iter_rules():
            methods = rule.methods or {"GET", "OPTIONS"}  # it has none if it takes any
            self._methods[rule.endpoint] |= methods
            if "OPTIONS" in methods and not getattr(rule, "provide_automatic_options", False):
                self.late_scopes.add(rule.endpoint.rpartition(".")[0] or None)
        routes = list(self._routes())
        self.table = LimitTable(routes, marks[0].allocator)
        self.has_early_limits = any(not it.limit.is_late for *_, its in routes for it in its)
        self.known: dict[tuple[str | None, str], Plan] = {}
        self.has_exemptions = False
        for endpoint, methods in self._methods.items():
            for plan in (self.of(endpoint, method) for method in methods):
                self.has_exemptions |= plan.is_exempt
                if plan.late:
                    self.late_scopes.add(endpoint.rpartition(".")[0] or None)

    @property
    def is_current(self) -> bool:
        return self._size == len(self._app.view_functions)

    def of(self, endpoint: str | None, method: str) -> Plan:
        plan = self.known.get((endpoint, method))
        if plan is None:
            plan = Plan(None) if endpoint is None else self._plan(endpoint, method)
            if len(self.known) < _MAX_PLANS:
                self.known[endpoint, method] = plan
        return plan

    def on_class(self, view_class: type | None) -> list[Mark]:
        """A view class's own marks and those that it inherits."""
        if view_class not in self._on_classes:
            classes = getattr(view_class, "__mro__", ())
            # Like a function's wrapper, a class keeps its marks in another extension's app.
            self._on_classes[view_class] = [
                mark
                for each in classes
                if MARKED_BY in vars(each)
                for mark in self._on(each) or vars(each)[MARKED_BY].of(each)
            ]
        return self._on_classes[view_class]

    def _routes(self) -> Iterator[Route]:
        for endpoint, view in list(self._app.view_functions.items()):
            served = self._methods.get(endpoint, ())
            own = [mark for method in sorted(served) or [""] for mark in self._own(view, method)]
            yield Route(self._view(endpoint), endpoint, _label(view), _limits(own))
            for name, marks in self._scopes(endpoint):
                yield Route(("scope", name), name, "", _limits(marks))
                yield Route(("endpoint", endpoint), endpoint, "", _limits(marks, defaults=True))

    def _view(self, endpoint: str) -> Hashable:
        """An endpoint's view. A function is a separate view in each registered blueprint."""
        return endpoint.rpartition(".")[0], identity_of(self._app.view_functions.get(endpoint))

    def _plan(self, endpoint: str, method: str) -> Plan:
        view, scopes = self._app.view_functions.get(endpoint), self._scopes(endpoint)
        identity, own = self._view(endpoint), self._own(view, method)
        is_exempt = None in own or any(None in marks for _, marks in scopes)
        skips_defaults = is_exempt or endpoint.rpartition(".")[2] == "static"
        placed: dict[Placement, Hashable] = {}
        for name, marks in scopes:
            if name or not skips_defaults:
                placed |= dict.fromkeys(_limits(marks, defaults=False), ("scope", name))
        if not skips_defaults:
            placed |= dict.fromkeys(_defaults(own, scopes, method), ("endpoint", endpoint))
        placed |= dict.fromkeys(_limits(own), identity)
        limits = [(each, self.table.listed(each, its)) for each, its in placed.items()]
        wrapped = {*_carried(view, method), *self.on_class(getattr(view, "view_class", None))}
        return Plan(
            identity,
            is_exempt,
            early={each: it for each, it in limits if it and not it.is_late},
            late=tuple(
                (each, it) for each, it in limits if it and it.is_late and each not in wrapped
            ),
        )

    def _scopes(self, endpoint: str) -> list[Scope]:
        """The app and the blueprints around an endpoint, outermost first."""
        parts = endpoint.split(".")[:-1]
        names = [".".join(parts[: count + 1]) for count in range(len(parts))]
        blueprints = [(name, self._in_scopes.get(name, [])) for name in names]
        return [("", self._on(self._app)), *blueprints]

    def _own(self, view: object, method: str) -> list[Mark]:
        """The marks of a view, its class and the class's handler of this method."""
        on_class = self.on_class(getattr(view, "view_class", None))
        return list(dict.fromkeys([*self._on(view), *on_class, *_carried(view, method)]))

    def _on(self, target: object) -> list[Mark]:
        return [mark for marks in self._marks for mark in marks.of(target)]


def _label(view: Any) -> str:
    return label_of(getattr(view, "view_class", view)) if hasattr(view, "__module__") else ""


def _limits(marks: list[Mark], *, defaults: bool = False) -> list[Placement]:
    return [mark for mark in marks if mark is not None and mark.limit.is_default == defaults]


def _defaults(own: list[Mark], scopes: list[Scope], method: str) -> Iterator[Placement]:
    """The default limits that apply, from the view outwards until one overrides the rest."""
    nearer: list[Any] = _limits(own)
    for _, marks in reversed(scopes):
        if any(each.limit.overrides(method) for each in nearer):
            return
        yield from (nearer := _limits(marks, defaults=True))


def _carried(view: object, method: str) -> list[Mark]:
    """The marks of the wrappers that a request with this method will pass."""
    if (view_class := getattr(view, "view_class", None)) is None:
        return carried_by(view)
    name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
    handler = getattr(view_class, name, None)
    # Flask-RESTful and Flask-RESTX apply these anew for each request.
    decorators = getattr(view_class, "method_decorators", ()) if handler else ()
    if isinstance(decorators, Mapping):
        decorators = decorators.get(method.lower(), ())
    placed = [getattr(each, MARK_FOR)(handler) for each in decorators if hasattr(each, MARK_FOR)]
    outer = [*carried_by(view), *carried_by(view_class.dispatch_request)]
    return [*outer, *reversed(placed), *carried_by(handler)]
