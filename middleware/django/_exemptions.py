"""Which requests lead to exempt views.

The gate runs before the middleware that chooses a request's language and URLconf. So a request
skips the gate if it *may* lead to an exempt view, and passes it later if it does not.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.urls import Resolver404, URLResolver, get_resolver
from django.utils import translation

from pyguard.middleware._core.exemptions import ExemptViews
from pyguard.middleware.django import _ninja, _rest_framework, _routes

EXEMPT = "_pyguard_exempt"  # an attribute of a view, which functools.wraps carries outwards
_MAX_URLCONFS = _MAX_HOSTS = 64
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "TRACE")


class _Exemption:
    """The value of a view's ``EXEMPT`` attribute. Unlike a flag, it can be in a weak set."""


# Empty until some view is exempt, so that no request is routed twice for nothing.
in_use: list[bool] = []
_unrouted: weakref.WeakSet[_Exemption] = weakref.WeakSet()  # no known URLconf leads to these


def mark(view: object) -> None:
    in_use[:] = [True]
    if EXEMPT not in vars(view):
        _unrouted.add(exemption := _Exemption())
        setattr(view, EXEMPT, exemption)


@functools.lru_cache(1024)
def is_exempt(view: object, method: str) -> bool:
    return any(_exemptions_of(view, method))


class Exemptions:
    """Predicts whether a request is exempt, from the URLconfs that one middleware has seen."""

    def __init__(self) -> None:
        self._views = ExemptViews()
        self._others: tuple[Any, ...] = ()  # URLconfs that other middleware has chosen
        self._hosts: set[int] = set()

    def may_apply(self, request: HttpRequest) -> bool:
        try:
            urlconf = getattr(request, "urlconf", None)
            resolver = get_resolver(urlconf)
            key = (resolver, request.method, request.path_info)
            views = self._views  # another thread may learn a URLconf meanwhile
            if (known := views.known.get(key)) is None:
                _note_routes(resolver)
                others = map(get_resolver, self._others if urlconf is None else ())
                found = any(_leads_to_exempt(each, request) for each in (resolver, *others))
                known = views.remember(key, found)
        except Exception:  # a URLconf or a converter has failed, and Django will report that
            return False
        return known or (bool(_unrouted) and urlconf is None and self._is_new_host(request))

    def learn(self, request: HttpRequest) -> None:
        """Remember the URLconf of a request that has been routed."""
        urlconf = getattr(request, "urlconf", None)
        if urlconf and urlconf not in self._others and len(self._others) < _MAX_URLCONFS:
            self._others += (urlconf,)
            self._views = ExemptViews()
            _note_routes(get_resolver(urlconf))

    def _is_new_host(self, request: HttpRequest) -> bool:
        """Whether the host is new. Its URLconf may hold the exempt views not yet found."""
        host = hash((request.META.get("HTTP_HOST"), request.META.get("HTTP_X_FORWARDED_HOST")))
        if host in self._hosts or len(self._hosts) >= _MAX_HOSTS:
            return False
        self._hosts.add(host)
        return True


@functools.lru_cache(_MAX_URLCONFS + 1)
def _note_routes(resolver: URLResolver) -> None:
    with suppress(Exception):  # an included URLconf is broken
        for _, view, _ in _routes.callbacks_of(resolver):
            for method in _METHODS:
                _unrouted.difference_update(list(_exemptions_of(view, method)))


def _leads_to_exempt(resolver: URLResolver, request: HttpRequest) -> bool:
    language = translation.get_language_from_path(request.path_info) or settings.LANGUAGE_CODE
    is_active = language == translation.get_language()
    with suppress(Resolver404), nullcontext() if is_active else translation.override(language):
        return is_exempt(resolver.resolve(request.path_info).func, request.method)
    return False


def _exemptions_of(view: object, method: str) -> Iterator[_Exemption]:
    return filter(None, (getattr(part, EXEMPT, None) for part in _handlers_of(view, method)))


def _handlers_of(view: Any, method: str) -> Iterator[object]:
    """The view, and whatever behind it answers this method."""
    yield view
    for operation in _ninja.operations_of(view):
        if method in operation.methods:
            yield from (operation.run, operation.view_func)
    if view_class := _routes.class_of(view):
        name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
        handler = getattr(view_class, (getattr(view, "actions", None) or {}).get(name, name), None)
        yield from (view_class, getattr(view_class, "dispatch", None), handler)
        yield _rest_framework.function_under(handler)
