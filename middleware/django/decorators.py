"""``limit`` and ``exempt``, for functions, classes and methods, in Django and REST framework."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.http import HttpRequest

from pyguard._native.gate import VISIT
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard.config.errors import ConfigError, show
from pyguard.middleware._front import Front
from pyguard.middleware._views import (
    EXEMPT,
    Limit,
    Names,
    RateSetting,
    View,
    ViewLimit,
    label_of,
    native_request,
)
from pyguard.middleware.django import views
from pyguard.middleware.django.answering import raw_of, refuse_in_view
from pyguard.middleware.django.middleware import serve, serve_async
from pyguard.middleware.django.setting import get_guard

T = TypeVar("T")

_PENDING = "pyguard.pending"  # in the environ or scope: limits that wait for REST framework's user
_names: Names = {}


def limit(rate: RateSetting = None, **settings: Any) -> Callable[[T], T]:
    """Limit a view, a class-based view or one of its methods.

        @login_required
        @limit("10/hour", key="user")
        def report(request): ...

    It takes a rule's settings, and ``key="user"``. Views share a bucket through ``name``.
    """
    wanted = Limit(rate, settings, _names, lambda r: native_request(r).resolver_match.kwargs)

    def decorate(target: Any) -> Any:
        _check_is_view(target)
        # method_decorator calls this for each request, with a partial of the bound method.
        innermost = inspect.unwrap(target, stop=lambda each: isinstance(each, functools.partial))
        instance = getattr(getattr(innermost, "func", None), "__self__", None)
        owner = views.class_of(target) if instance is None else type(instance)
        label = label_of(target) if instance is None else f"{label_of(owner)}.{target.__name__}"
        placed = wanted.on(label)
        if wanted.name or not label.startswith("django.utils.decorators."):  # its trial run
            views.limits.add(placed)
        if not isinstance(target, type):
            return _limited(target, placed, owner)
        target.dispatch = _limited(target.dispatch, placed, None)  # type: ignore[attr-defined]
        return target

    return decorate


def exempt(target: T) -> T:
    """Spare a view, a class or a method the guard's rules and shedding, but not its own limits.

    @exempt
    def health(request): ...
    """
    _check_is_view(target)
    views.note_exemption()
    view: Any = target

    def call(*args: Any, **kwargs: Any) -> Any:
        return view(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await view(*args, **kwargs)

    # Not the function itself, which another route may lead to.
    wrapper = functools.wraps(view)(call_async if iscoroutinefunction(view) else call)
    marked: Any = target if isinstance(target, type) else wrapper
    setattr(marked, EXEMPT, True)
    return marked  # type: ignore[no-any-return]


def _check_is_view(target: object) -> None:
    if not (hasattr(target, "dispatch") if isinstance(target, type) else callable(target)):
        raise ConfigError(f"{show(target)} is not a view, a class-based view or a method of one")


def _limited(view: View, limit: ViewLimit, owner: Any) -> View:
    """``owner`` is the class that ``view`` leads to, if that is known before it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        request, view_class = args[0], owner
        if not isinstance(request, HttpRequest):
            request, view_class = _request_and_class(args, owner)
        if view_class is not None and _is_async(view_class):
            return call_async(*args, **kwargs)
        visit = raw_of(request).get(VISIT)
        if visit is None:
            return serve(*_enter_alone(request), lambda _: call(*args, **kwargs), request)
        if limit.is_late and _has_yet_to_authenticate(request, view_class):
            return _after_authentication(view_class, limit, request, lambda: view(*args, **kwargs))
        if limit.needs_user:
            visit.user = getattr(request, "user", None)
        refusal = limit.check(visit, request)
        return view(*args, **kwargs) if refusal is None else refuse_in_view(request, refusal)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        request = args[0] if isinstance(args[0], HttpRequest) else _request_and_class(args, None)[0]
        visit = raw_of(request).get(VISIT)
        if visit is None:
            alone = _enter_alone(request)
            return await serve_async(*alone, lambda _: call_async(*args, **kwargs), request)
        if limit.needs_user:
            visit.user = await _user_of(request)
        refusal = await limit.check_async(visit, request)
        return await view(*args, **kwargs) if refusal is None else refuse_in_view(request, refusal)

    return functools.wraps(view)(call_async if iscoroutinefunction(view) else call)


def _request_and_class(args: tuple[Any, ...], owner: Any) -> tuple[Any, Any]:
    """The first argument is a class-based view, or else REST framework's request."""
    return (args[0], owner) if hasattr(args[0], "META") else (args[1], type(args[0]))


@functools.lru_cache(1024)
def _is_async(view_class: Any) -> bool:
    """Such a class's ``dispatch`` is a plain function that returns a coroutine."""
    return bool(getattr(view_class, "view_is_async", False))


def _enter_alone(request: HttpRequest) -> tuple[Front, Permit]:
    """For a view that is called with no middleware before it, as by a test's RequestFactory."""
    front = Front(get_guard())
    return front, front.enter(raw_of(request), hasattr(request, "scope"), is_exempt=True)


async def _user_of(request: Any) -> object:
    user = getattr(request, "user", None)
    if hasattr(type(user), "_setup"):  # it is lazy, and loading it may query the database
        await sync_to_async(hasattr)(user, "pk")
    return user


def _has_yet_to_authenticate(request: object, view_class: object) -> bool:
    return isinstance(request, HttpRequest) and hasattr(view_class, "perform_authentication")


def _after_authentication(
    view_class: Any, limit: ViewLimit, request: HttpRequest, dispatch: Callable[[], Any]
) -> Any:
    """REST framework finds its user inside ``dispatch``, so the limit is met in there."""
    if not hasattr(view_class.initial, _PENDING):
        view_class.initial = _with_pending_limits(view_class.initial)
    raw = raw_of(request)
    raw.setdefault(_PENDING, []).append(limit)
    try:
        return dispatch()
    finally:
        raw.pop(_PENDING, None)


def _with_pending_limits(initial: View) -> View:
    @functools.wraps(initial)
    def call(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        initial(self, request, *args, **kwargs)
        raw = raw_of(request)
        for limit in raw.pop(_PENDING, ()):
            raw[VISIT].user = request.user
            if refusal := limit.check(raw[VISIT], request):
                _answer_instead(self, request, refusal)

    setattr(call, _PENDING, True)
    return call


def _answer_instead(view: Any, request: Any, refusal: Refused) -> None:
    """Past the project's exception handler, which may take all that it does not know for a 500."""
    view.handle_exception = lambda error: refuse_in_view(request, refusal)
    raise refusal
