"""``limit`` and ``exempt``, for functions, classes and methods, in Django and its API toolkits."""

import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar, Unpack

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponse

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY, RequestContext
from pyguard._rules.buckets import unbound_views
from pyguard.config.errors import ConfigError, show
from pyguard.config.rule import RateSetting
from pyguard.middleware._core.view_keys import native_request
from pyguard.middleware._core.view_limits import (
    Limit,
    Placement,
    View,
    ViewLimit,
    label_of,
    wrapped_views,
)
from pyguard.middleware._core.view_settings import ViewSettings
from pyguard.middleware._frameworks.django_answers import raw_of, refuse_in_view
from pyguard.middleware.django import _exemptions, _ninja, _rest_framework, _routes, _users
from pyguard.middleware.django._routes import preflight_refusal
from pyguard.middleware.django._serving import admit_without_middleware, context_of_stream

T = TypeVar("T")

_MAX_ROUTES = 1024

# All that are on views. Unlike a WeakSet, it can be listed while another thread adds to it.
_limits: weakref.WeakKeyDictionary[Limit, None] = weakref.WeakKeyDictionary()


def named_limits() -> list[ViewLimit]:
    """The limits that were given a name, whether or not a route leads to their views."""
    return [each.named for ref in _limits.keyrefs() if (each := ref()) and each.named]


unbound_views.append(lambda: [each.rule for each in named_limits()])


def limit(rate: RateSetting = None, **settings: Unpack[ViewSettings]) -> Callable[[T], T]:
    """Limit a view, a class-based view or one of its methods.

        @login_required
        @limit("10/hour", key="user")
        def report(request): ...

    It takes a rule's settings, and ``key="user"``. Limits with one ``name`` share buckets.
    """
    wanted = Limit(
        rate, settings, lambda r: native_request(r).resolver_match.kwargs, _users.may_query
    )

    def decorate(target: Any) -> Any:
        _check_is_view(target)
        if method := _method_under(target):
            return _on_this_call(wanted, target, method)
        _limits[wanted] = None
        if getattr(target, "__module__", None) == "django.utils.decorators":
            _routes.mark(target, wanted)  # method_decorator's trial run, whose attributes it copies
            return target
        if isinstance(target, type):
            target.dispatch = _limited(target.dispatch, wanted.on(target))  # type: ignore[attr-defined]
            return target
        return _on_function(wanted, target)

    return decorate


def exempt(target: T) -> T:
    """Exempt a view, class or method from the guard's rules and shedding, not its own limits.

    @exempt
    def health(request): ...
    """
    _check_is_view(target)
    if hasattr(operation := _ninja.operation_made_of(target), "view_func"):
        operation.view_func = _exempted(operation.view_func)
    return _exempted(target)  # type: ignore[no-any-return]


def _exempted(view: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return view(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await view(*args, **kwargs)

    async def stream_async(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for item in view(*args, **kwargs):
            yield item

    # Not the function itself, which another route may lead to.
    marked = view if isinstance(view, type) else _like(view, call, call_async, stream_async)
    if _method_under(view) is None:
        _exemptions.mark(marked)
    return marked


def _like(view: View, call: View, call_async: View, stream_async: View) -> View:
    """Pick the wrapper of the view's kind, which tells Django and Ninja how to call it."""
    if inspect.isasyncgenfunction(view):
        return functools.wraps(view)(stream_async)
    return functools.wraps(view)(call_async if iscoroutinefunction(view) else call)


def _check_is_view(target: object) -> None:
    if not (hasattr(target, "dispatch") if isinstance(target, type) else callable(target)):
        raise ConfigError(f"{show(target)} is not a view, a class-based view or a method of one")


def _on_function(wanted: Limit, function: View) -> View:
    operations = _ninja.operations_of(function)
    # Ninja's operations all run one method, but are not copies of one function.
    placement = wanted.on(operations[0] if operations else function, label_of(function))
    if operations and wanted.needs_user:  # it authenticates, and then calls ``view_func``
        for operation in operations:
            operation.view_func = _limited(operation.view_func, placement)
        return function
    _ninja.limit_operation_made_of(function, lambda view: _limited(view, placement))
    return _limited(function, placement, function if _routes.class_of(function) else None)


def _method_under(target: object) -> Any:
    """The bound method, if ``target`` is the partial that ``method_decorator`` makes of it."""
    for layer in wrapped_views(target):
        if isinstance(layer, functools.partial):
            is_named = inspect.ismethod(layer.func) and hasattr(layer, "__name__")
            return layer.func if is_named else None
    return None


def _on_this_call(wanted: Limit, target: Any, method: Any) -> View:
    view_class = type(method.__self__)
    if wanted not in _limits:
        wanted = _from_trial_run(wanted, target, method)
    placement = wanted.on(view_class, _routes.method_label(view_class, target))
    return _limited(target, placement, method.__self__)


def _from_trial_run(wanted: Limit, target: Any, method: Any) -> Limit:
    """The equal limit from ``method_decorator``'s trial run, if each request makes a new one."""
    used = [getattr(mark, "limit", mark) for mark in _routes.marks_of(target)]
    for base in type(method.__self__).__mro__:
        for layer in wrapped_views(vars(base).get(target.__name__)):
            if getattr(layer, "__wrapped__", None) is method.__func__:
                for mark in _routes.marks_of(layer):
                    is_free = isinstance(mark, Limit) and mark not in used
                    if is_free and mark.outline == wanted.outline:
                        return mark  # type: ignore[no-any-return]
    return wanted


def _limited(view: View, placement: Placement, owner: Any = None) -> View:
    """Wrap a view in a limit. ``owner`` is its instance or ``as_view()``, if not an argument."""
    needs_user, is_late = placement.limit.needs_user, placement.limit.is_late
    owner_class: Any = None if owner is None else _routes.class_of(owner) or type(owner)
    is_generator = inspect.isgeneratorfunction(view)
    found: dict[object, tuple[int, ViewLimit]] = {}  # by the route's view, with its generation

    def find(request: Any, context: RequestContext) -> ViewLimit:
        callback = getattr(request.resolver_match, "func", None)
        known = found.get(callback)
        if known is None or known[0] != _routes.generation:
            if len(found) >= _MAX_ROUTES:  # a custom resolver may make a view for each request
                found.clear()
            limit = _routes.table_for(request).find(placement, view, callback, context)
            known = found[callback] = _routes.generation, limit
        return known[1]

    def check(request: Any, context: RequestContext) -> Refused | None:
        if request.method == "OPTIONS" and (refusal := preflight_refusal(request, context)):
            return refusal
        if needs_user:
            context.user = _users.user_of(request)
        return find(request, context).check(context, request)

    async def check_async(request: Any, context: RequestContext) -> Refused | None:
        if request.method == "OPTIONS" and (refusal := preflight_refusal(request, context)):
            return refusal
        limit = find(request, context)
        if is_late:
            return await _users.check_async(limit, context, request)
        return await limit.check_async(context, request)

    def check_authenticated(request: Any) -> HttpResponse | None:
        refusal = check(request, raw_of(request)[CONTEXT_KEY])
        return refuse_in_view(request, refusal) if refusal else None

    def call(*args: Any, **kwargs: Any) -> Any:
        request, self = args[0], owner
        view_class: Any = owner_class
        if not isinstance(request, HttpRequest) and not hasattr(request, "META"):
            self, request, view_class = args[0], args[1], type(args[0])
        if view_class is not None and _is_async(view_class):
            return call_async(*args, **kwargs)
        context = raw_of(request).get(CONTEXT_KEY)
        if context is None:
            adapter, permit = admit_without_middleware(request)
            return adapter.call(permit, request, lambda _: call(*args, **kwargs))
        if is_late and _has_yet_to_authenticate(request, view_class):
            with _rest_framework.after_authentication(self, request, check_authenticated):
                return view(*args, **kwargs)
        if (refusal := check(request, context)) is None:
            return view(*args, **kwargs)
        return _raising(refusal) if is_generator else refuse_in_view(request, refusal)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        request, self = args[0], owner
        view_class: Any = owner_class
        if not hasattr(request, "META"):
            self, request, view_class = args[0], args[1], type(args[0])
        context = raw_of(request).get(CONTEXT_KEY)
        if context is None:
            adapter, permit = admit_without_middleware(request)
            return await adapter.call_async(permit, request, lambda _: call_async(*args, **kwargs))
        if is_late and _has_yet_to_authenticate(request, view_class):
            with _rest_framework.after_authentication(self, request, check_authenticated):
                return await view(*args, **kwargs)
        if (refusal := await check_async(request, context)) is None:
            return await view(*args, **kwargs)
        return refuse_in_view(request, refusal)

    async def stream_async(request: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with context_of_stream(request) as context:
            if refusal := await check_async(request, context):
                raise refusal
            async for item in view(request, **kwargs):
                yield item

    wrapper = _like(view, call, call_async, stream_async)
    _routes.mark(wrapper, placement)
    return wrapper


def _raising(refusal: Refused) -> Iterator[Any]:
    """A stream that raises the refusal, for a Ninja operation that cannot return a response."""
    yield from ()
    raise refusal


@functools.lru_cache(1024)
def _is_async(view_class: Any) -> bool:
    """Whether a view class is async. Its ``dispatch`` is a ``def`` that returns a coroutine."""
    return bool(getattr(view_class, "view_is_async", False))


def _has_yet_to_authenticate(request: object, view_class: object) -> bool:
    return isinstance(request, HttpRequest) and _rest_framework.is_view_class(view_class)
