"""Which limits and exemptions belong to a Flask endpoint.

A decorator above ``@app.route`` wraps a function that has been registered already, so wrapping
cannot be all that it does. It also leaves a mark, and marks are looked up by endpoint.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import MethodType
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
        self._on: dict[object, tuple[object, list[Mark]]] = {}  # a view need not be hashable

    def add(self, target: object, mark: Mark) -> None:
        for each in _unwrapped(target):
            marks = self._on.setdefault(_key(each), (self._watch(each), []))[1]
            if mark not in marks:
                marks.insert(0, mark)

    def _watch(self, target: object) -> object:
        """Marks go with their target: some frameworks decorate a new one for each request."""
        key, owner = _key(target), target.__self__ if isinstance(target, MethodType) else target
        with suppress(TypeError):
            return weakref.ref(owner, lambda _: self._on.pop(key, None))
        return target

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
        return self._on.get(_key(target), (None, []))[1]


def _key(view: object) -> object:
    """A bound method is made anew each time that it is named."""
    return (id(view.__self__), id(view.__func__)) if isinstance(view, MethodType) else id(view)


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
