"""What the decorators have said of the project's views."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest
from django.urls import Resolver404, get_resolver

from pyguard.middleware._views import EXEMPT, ExemptViews, ViewLimit

limits: weakref.WeakSet[ViewLimit] = weakref.WeakSet()
# Empty until some view is exempt, so that no request is routed twice for nothing.
exemption_test: list[Callable[[HttpRequest], bool]] = []

_exempt = ExemptViews()


def note_exemption() -> None:
    exemption_test[:] = [is_exempt]


def is_exempt(request: HttpRequest) -> bool:
    try:
        resolver = get_resolver(getattr(request, "urlconf", None))
        key = (resolver, request.method, request.path_info)
        if (known := _exempt.known.get(key)) is not None:
            return known
        try:
            view = resolver.resolve(request.path_info).func
        except Resolver404:
            return _exempt.remember(key, False)
    except Exception:  # a converter has failed, and Django will report that
        return False
    parts = _parts(view, (request.method or "").lower())
    return _exempt.remember(key, any(getattr(part, EXEMPT, False) for part in parts))


def class_of(view: object) -> Any:
    """The class behind what ``as_view`` has made. REST framework's view sets call it ``cls``."""
    return getattr(view, "view_class", None) or getattr(view, "cls", None)


def _parts(view: object, method: str) -> list[object]:
    """The view, and in a class-based one whatever else answers this method."""
    if (owner := class_of(view)) is None:
        return [view]
    if method == "head" and not hasattr(owner, "head"):
        method = "get"
    handler = getattr(owner, (getattr(view, "actions", None) or {}).get(method, method), None)
    parts = [view, owner, getattr(owner, "dispatch", None), handler]
    if inspect.isfunction(handler) and handler.__module__ == "rest_framework.decorators":
        parts.append(inspect.getclosurevars(handler).nonlocals.get("func"))  # under @api_view
    return parts
