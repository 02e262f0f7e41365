"""The wrappers of views, which check a late limit at its place among the decorators."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from flask import request

from pyguard._native.gate.gate import RequestContext
from pyguard.middleware._core.view_limits import View, ViewLimit
from pyguard.middleware.flask._marks import CARRIED, Mark

if TYPE_CHECKING:
    from pyguard.middleware.flask._hooks import AppHooks

CHECKED_EARLY = "_pyguard_checked_early"  # an attribute of a request: placements already checked
_IS_WRAPPED = "_pyguard_checks_class_limits"  # an attribute of a dispatch_request
_request = request._get_current_object  # type: ignore[attr-defined]

Pending = tuple[ViewLimit, RequestContext] | None


def wrap_view(view: View, mark: Mark, find_hooks: Callable[[], "AppHooks"]) -> View:
    def pending(args: tuple[Any, ...]) -> tuple[Pending, ...]:
        if mark is None or mark in getattr(_request(), CHECKED_EARLY, ()):
            return ()
        return (find_hooks().pending(mark),)

    wrapper = _wrap(view, pending)
    setattr(wrapper, CARRIED, (mark, *getattr(view, CARRIED, ())))
    return wrapper


def wrap_class(view_class: Any, find_hooks: Callable[[], "AppHooks"]) -> None:
    """Wrap ``dispatch_request`` once, to check all the class's limits inside ``decorators``."""

    def pending(args: tuple[Any, ...]) -> Iterator[Pending]:
        hooks = find_hooks()
        return (hooks.pending(mark) for mark in hooks.plans.on_class(type(args[0])) if mark)

    if not hasattr(view_class.dispatch_request, _IS_WRAPPED):
        view_class.dispatch_request = _wrap(view_class.dispatch_request, pending)
        setattr(view_class.dispatch_request, _IS_WRAPPED, True)


def _wrap(view: View, pending: Callable[[tuple[Any, ...]], Any]) -> View:
    def call(*args: Any, **kwargs: Any) -> Any:
        for found in pending(args):
            if found and (refusal := found[0].check(found[1])):
                raise refusal
        return view(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        for found in pending(args):
            if found and (refusal := await found[0].check_async(found[1])):
                raise refusal
        return await view(*args, **kwargs)

    return functools.wraps(view)(call_async if inspect.iscoroutinefunction(view) else call)
