"""Marks: the limits and exemptions that decorators put on views, classes, blueprints and apps.

A decorator above ``@app.route`` wraps a function that has been registered already, so wrapping
cannot be all that it does. It also leaves a mark, and marks are looked up by endpoint.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from types import MethodType
from typing import Any

from flask import Flask, request

from pyguard.config.rule import RateSetting
from pyguard.middleware._core.view_limits import Limit, Placement, wrapped_views
from pyguard.middleware._core.view_names import NameAllocator

CARRIED = "_pyguard_marks"  # an attribute of a wrapper, which functools.wraps carries outwards
MARKED_BY = "_pyguard_marked_by"  # an attribute of a class: the Marks that last marked it
MARK_FOR = "_pyguard_mark_for"  # an attribute of a decorator: returns its mark for a view

Mark = Placement | None  # None is an exemption


class FlaskLimit(Limit):
    """A limit of one ``FlaskGuard``. ``apps_before`` tells the runs of an app factory apart."""

    def __init__(
        self, rate: RateSetting, settings: Mapping[str, Any], marks: "Marks", **flags: Any
    ) -> None:
        super().__init__(rate, settings, lambda _: request.view_args or {}, **flags)
        self.marks = marks
        self.apps_before = marks.apps


class Marks:
    """The marks of one ``FlaskGuard``, by their target."""

    def __init__(self, find_user: Callable[[], object]) -> None:
        self.find_user = find_user
        self.allocator = NameAllocator()
        self.apps = 0  # how many the extension has been given
        self._unnamed: list[weakref.ref[Flask]] = []  # apps that have yet to name their limits
        self._on: dict[object, tuple[object, list[Mark]]] = {}  # a view need not be hashable

    def add_app(self, app: Flask) -> None:
        self.apps += 1
        self._unnamed = [*(each for each in self._unnamed if each()), weakref.ref(app)]

    def take_apps_before(self, app: Flask) -> list[Flask]:
        """Remove and return the apps added before this one whose limits are not yet named."""
        apps = [each() for each in self._unnamed]
        if app not in apps:
            return []
        self._unnamed = self._unnamed[apps.index(app) + 1 :]
        return [each for each in apps[: apps.index(app)] if each]

    def add(self, target: object, mark: Mark) -> None:
        for each in wrapped_views(target):
            marks = self._on.setdefault(_key(each), (self._watch(each), []))[1]
            if mark not in marks:
                marks.insert(0, mark)
            if isinstance(each, partial | MethodType):  # its function may serve other views
                return

    def of(self, target: object) -> list[Mark]:
        """A target's marks, latest first, without those that an app factory has repeated since."""
        marks = self._on.get(_key(target), (None, []))[1]
        outdated = set(self._outdated([mark for mark in marks if mark is not None]))
        return [mark for mark in marks if mark not in outdated]

    def _outdated(self, marks: list[Any]) -> Iterator[Mark]:
        """The marks that an app factory's latest run has repeated.

        A factory that limits a shared blueprint or class marks it again on each run. A run is known
        by how many apps the extension had been given before it.
        """
        while marks:
            kind = _kind(marks[0])
            runs: defaultdict[int, list[Mark]] = defaultdict(list)
            for mark in marks:
                if _kind(mark) == kind:
                    runs[mark.limit.apps_before].append(mark)
            marks = [mark for mark in marks if _kind(mark) != kind]
            latest = max(runs)
            for run in takewhile(runs.__contains__, range(latest - 1, latest - self.apps, -1)):
                yield from runs[run][: len(runs[latest])]

    def _watch(self, target: object) -> object:
        """Drop a target's marks when it is freed, since another object may then get its id."""
        key, owner = _key(target), target.__self__ if isinstance(target, MethodType) else target
        with suppress(TypeError):
            return weakref.ref(owner, lambda _: self._on.pop(key, None))
        return target


def carried_by(view: object) -> list[Mark]:
    """The marks whose wrappers run when this is called, the outermost first."""
    layers = (*wrapped_views(view), getattr(type(view), "__call__", None))  # noqa: B004
    found = (getattr(each, CARRIED, ()) for each in layers)  # a proxy may make up anything
    return list(dict.fromkeys(mark for marks in found if type(marks) is tuple for mark in marks))


def _kind(mark: Placement) -> object:
    return mark.limit.is_default, mark.limit.outline


def _key(view: object) -> object:
    """An id for a view. Each access to a bound method creates a new object."""
    return (id(view.__self__), id(view.__func__)) if isinstance(view, MethodType) else id(view)
