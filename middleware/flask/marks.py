"""Which limits and exemptions belong to a Flask endpoint.

A decorator above ``@app.route`` wraps a function that has been registered already, so wrapping
cannot be all that it does. It also leaves a mark, and marks are looked up by endpoint.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flask import Flask

from pyguard.middleware._views import ViewLimit

CARRIED = "_pyguard_marks"  # an attribute of a wrapper, which functools.wraps carries outwards

Mark = ViewLimit | None  # None is an exemption


class Plan(NamedTuple):
    is_exempt: bool
    early: tuple[ViewLimit, ...]  # before any hook of the app
    late: tuple[ViewLimit, ...]  # before the view: those that no wrapper will see to


class Marks:
    def __init__(self) -> None:
        self._on: dict[int, tuple[object, list[Mark]]] = {}  # a view need not be hashable

    def add(self, target: object, mark: Mark) -> None:
        for each in _unwrapped(target):
            self._on.setdefault(id(each), (each, []))[1].insert(0, mark)

    def plan(self, app: Flask, endpoint: str, method: str) -> Plan:
        view = app.view_functions.get(endpoint)
        names = endpoint.split(".")[:-1]
        blueprints = [app.blueprints.get(".".join(names[: n + 1])) for n in range(len(names))]
        handlers = [view, *_methods(getattr(view, "view_class", None), method)]
        carried = [mark for each in handlers for mark in getattr(each, CARRIED, ())]
        around = [mark for each in (*blueprints, view) for mark in self._of(each)]
        limits = [mark for mark in dict.fromkeys(around + carried) if mark is not None]
        return Plan(
            is_exempt=None in around or None in carried,
            early=tuple(limit for limit in limits if not limit.is_late),
            late=tuple(limit for limit in limits if limit.is_late and limit not in carried),
        )

    def _of(self, target: object) -> list[Mark]:
        return self._on.get(id(target), (None, []))[1]


def _unwrapped(view: object) -> Iterator[object]:
    for _ in range(100):
        yield view
        if (view := getattr(view, "__wrapped__", None)) is None:
            return


def _methods(view_class: Any, method: str) -> list[object]:
    if view_class is None:
        return []
    name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
    return [view_class.dispatch_request, getattr(view_class, name, None)]
