"""What limits and exemptions need to know of REST framework, which is never imported.

REST framework authenticates in ``initial``, inside ``dispatch``. A limit that is written outside
that, and may need the user, is stored on the request. The view's instance gets an ``initial`` that
checks it, so no class is changed. A throttle would not do: ``get_throttles`` and ``@action``
replace a view's throttles, and their refusals go to ``EXCEPTION_HANDLER``.

If a view authenticates without that ``initial``, its limit has been skipped, and that is logged.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.http import HttpRequest, HttpResponse

from pyguard._runtime.logs import fields, logger
from pyguard.middleware._core.view_limits import label_of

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
    """Run ``check`` after ``view`` authenticates. It is an instance, or made by ``as_view``."""
    if hasattr(view, "dispatch"):
        view.initial = _initial
    else:
        name = "view_initkwargs" if hasattr(view, "view_class") else "initkwargs"
        getattr(view, name, {}).update(initial=_initial)
    was_authenticated = hasattr(request, "auth")  # REST framework sets it, if only to None
    request.META.setdefault(_PENDING, []).append(check)
    try:
        yield
    finally:
        is_pending = request.META.pop(_PENDING, None)
        if is_pending and hasattr(request, "auth") and not was_authenticated:
            _report_skipped(label_of(view))


@functools.lru_cache(1024)  # once for each
def _report_skipped(label: str) -> None:
    logger().error(
        "%s has authenticated a request without calling initial(), so a limit that needs the user"
        " was skipped: put the limit on the view's methods",
        label,
        extra=fields("view.limit_skipped", view=label),
    )


def _initial(request: Any, *args: Any, **kwargs: Any) -> None:
    view, checks = request.parser_context["view"], request.META.pop(_PENDING, ())
    type(view).initial(view, request, *args, **kwargs)
    refusals = (check(request) for check in checks)
    if refusal := next(filter(None, refusals), None):
        # Replace the method's handler, which ``dispatch`` looks up next. View sets do the same.
        method = request.method.lower()
        handler = method if method in view.http_method_names else "http_method_not_allowed"
        setattr(view, handler, lambda *args, **kwargs: refusal)
