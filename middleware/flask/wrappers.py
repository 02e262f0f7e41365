"""What the decorators put around a view, so that a late limit runs where it is written."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from flask import request

from pyguard._native.gate.gate import RequestContext
from pyguard.middleware._core.view_limits import View, ViewLimit
from pyguard.middleware.flask.marks import CARRIED, Mark

if TYPE_CHECKING:
    from pyguard.middleware.flask.site import Site

MET_EARLY = "_pyguard_met_early"  # an attribute of a request: placements that need no second look
_IS_WRAPPED = "_pyguard_meets_class_limits"  # an attribute of a dispatch_request
_request = request._get_current_object  # type: ignore[attr-defined]

Unmet = tuple[ViewLimit, RequestContext] | None


def wrap_view(view: View, mark: Mark, find_site: Callable[[], "Site"]) -> View:
    def unmet(args: tuple[Any, ...]) -> tuple[Unmet, ...]:
        if mark is None or mark in getattr(_request(), MET_EARLY, ()):
            return ()
        return (find_site().unmet(mark),)

    wrapper = _wrap(view, unmet)
    setattr(wrapper, CARRIED, (mark, *getattr(view, CARRIED, ())))
    return wrapper


def wrap_class(view_class: Any, find_site: Callable[[], "Site"]) -> None:
    """One wrapper meets all of a class's limits, inside its ``decorators``."""

    def unmet(args: tuple[Any, ...]) -> Iterator[Unmet]:
        site = find_site()
        return (site.unmet(mark) for mark in site.plans.on_class(type(args[0])) if mark)

    if not hasattr(view_class.dispatch_request, _IS_WRAPPED):
        view_class.dispatch_request = _wrap(view_class.dispatch_request, unmet)
        setattr(view_class.dispatch_request, _IS_WRAPPED, True)


def _wrap(view: View, unmet: Callable[[tuple[Any, ...]], Any]) -> View:
    def call(*args: Any, **kwargs: Any) -> Any:
        for found in unmet(args):
            if found and (refusal := found[0].check(found[1])):
                raise refusal
        return view(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        for found in unmet(args):
            if found and (refusal := await found[0].check_async(found[1])):
                raise refusal
        return await view(*args, **kwargs)

    return functools.wraps(view)(call_async if inspect.iscoroutinefunction(view) else call)
