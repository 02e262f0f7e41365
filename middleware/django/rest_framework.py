"""What limits and exemptions need to know of REST framework, which is never imported.

It finds its user in ``initial``, inside ``dispatch``. A limit that is written outside that, and may
need the user, is left with the request. The instance of the view that serves the request gets an
``initial`` that meets it, so no class is changed. A throttle would not do: ``get_throttles`` and
``@action`` replace a view's throttles, and their refusals go to ``EXCEPTION_HANDLER``.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.http import HttpRequest, HttpResponse

Check = Callable[[Any], HttpResponse | None]  # takes the request, and may refuse it

_PENDING = "pyguard.pending"  # the checks, in a request's META


def is_view_class(view_class: object) -> bool:
    return hasattr(view_class, "perform_authentication")


def function_under(handler: object) -> object:
    """The function that ``@api_view`` has made this handler of, if it has."""
    if inspect.isfunction(handler) and handler.__module__ == "rest_framework.decorators":
        return inspect.getclosurevars(handler).nonlocals.get("func")
    return None


@contextmanager
def after_authentication(view: Any, request: HttpRequest, check: Check) -> Iterator[None]:
    """``view`` is an instance that is about to dispatch, or what ``as_view`` has made."""
    if hasattr(view, "dispatch"):
        view.initial = _initial
    else:
        (view.view_initkwargs if hasattr(view, "view_class") else view.initkwargs).update(
            initial=_initial
        )
    request.META.setdefault(_PENDING, []).append(check)
    try:
        yield
    finally:
        request.META.pop(_PENDING, None)


def _initial(request: Any, *args: Any, **kwargs: Any) -> None:
    view = request.parser_context["view"]
    type(view).initial(view, request, *args, **kwargs)
    refusals = (check(request) for check in request.META.pop(_PENDING, ()))
    if refusal := next(filter(None, refusals), None):
        # As a view set binds its actions. ``dispatch`` looks for the handler next.
        method = request.method.lower()
        handler = method if method in view.http_method_names else "http_method_not_allowed"
        setattr(view, handler, lambda *args, **kwargs: refusal)
