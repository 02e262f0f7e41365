"""A limit for FastAPI or Starlette in its three forms: dependency, decorator and awaitable."""

import functools
import gc
import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Annotated, Any, NoReturn, Self, TypeVar, cast, get_args, get_origin, overload

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard.config.errors import ConfigError, show
from pyguard.middleware._core.view_limits import Limit, View, wrapped_views
from pyguard.middleware._frameworks.starlette_routes import DECORATORS, Dependency, find_limit

Endpoint = TypeVar("Endpoint", bound=View)

_CONNECTION = "pyguard_connection"  # the parameter that a decorator adds to its endpoint's
_UNKNOWN = object()
_WRAPPED_REFERENCES = 3  # `__wrapped__`, the wrapper's closure and the count's own argument


class RouteLimit(Dependency):
    """What ``limit`` returns. Give it to ``Depends``, decorate an endpoint with it, or await it."""

    _has_user: bool

    @classmethod
    def of(cls, limit: Limit, user: View | None) -> Self:
        function = _checker(limit) if user is None else _checker_of_user(limit, user)
        made = cls(function)
        # Older FastAPI asks only whether ``__call__`` is a coroutine function. Calls ignore it.
        vars(made).update(limit=limit, _has_user=user is not None, __call__=function)
        return made

    @overload
    def __call__(self, /, connection: HTTPConnection, found: object = ...) -> Awaitable[None]: ...
    @overload
    def __call__(self, endpoint: Endpoint, /) -> Endpoint: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and callable(args[0])):
            return self.func(*args, **kwargs)
        # Searching the heap takes milliseconds, so it is skipped for a function that is new.
        is_held = sys.getrefcount(args[0]) > _NEW_FUNCTION_REFERENCES
        if (is_held and _has_route(args[0])) or _wraps_a_route(args[0]):
            raise ConfigError(
                f"limit on {show(args[0])}: its route would not see the limit; put @limit below "
                "the route's decorator, or give the route dependencies=[Depends(limit(...))]"
            )
        return self._decorate(args[0])

    def _decorate(self, endpoint: View) -> View:
        if self.limit.is_default:
            raise ConfigError("default_limit is not a decorator; give it to Depends(...)")
        if isinstance(endpoint, type):
            raise ConfigError(f"limit on {show(endpoint)}: put it on the methods of the class")
        layers = [*wrapped_views(endpoint), type(endpoint).__call__]
        is_async = any(map(inspect.iscoroutinefunction, layers))
        is_stream = any(map(_is_generator, layers))  # its response starts before it runs
        would_hold_thread = bool(self.limit.checked_rule.wait) and not is_async
        if self._has_user or is_stream or would_hold_thread:
            return _with_dependency(endpoint, self, is_async)
        return _with_check(endpoint, self.limit, is_async)


class _ReferenceCounter(Dependency):
    """Is called as a ``RouteLimit`` is, since the references that a call holds vary by Python."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return sys.getrefcount(args[0])


# A route adds at least two.
_NEW_FUNCTION_REFERENCES: int = _ReferenceCounter(cast(Any, print))(lambda: None)


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _has_route(endpoint: object) -> bool:
    """Whether a route has this endpoint already, as when a decorator is above the route's."""
    holders = gc.get_referrers(endpoint)
    tables = [each for each in holders if type(each) is dict and each.get("endpoint") is endpoint]
    holders += gc.get_referrers(*tables) if tables else ()  # an object's __dict__ may be its own
    return any(issubclass(type(each), BaseRoute) for each in holders)


def _wraps_a_route(endpoint: object) -> bool:
    """Whether a route has a function inside this one, as when another decorator is between."""
    return any(
        inspect.isfunction(getattr(layer, "__wrapped__", None))
        and sys.getrefcount(layer.__wrapped__) > _WRAPPED_REFERENCES
        and _has_route(layer.__wrapped__)
        for layer in wrapped_views(endpoint)
    )


def _user_of(connection: HTTPConnection) -> object:
    return getattr(connection.state, "user", None) or connection.scope.get("user")


def _start_check(
    limit: Limit, connection: HTTPConnection, user: object = _UNKNOWN, in_thread: bool = False
) -> Any:
    """Returns what ``ViewLimit.start_check`` does, or ``in_thread`` what ``check`` does."""
    scope = connection.scope
    if (context := scope.get(CONTEXT_KEY)) is None:
        raise ConfigError("limit needs app.add_middleware(ASGIMiddleware, guard=guard)")
    if limit.is_late:
        context.user = _user_of(connection) if user is _UNKNOWN else user
    if (its := find_limit(limit, scope, context)) is None:
        return None
    return its.check(context, connection) if in_thread else its.start_check(context, connection)


def _checker(limit: Limit) -> Callable[..., Awaitable[None]]:
    async def limited(connection: HTTPConnection) -> None:
        rest = _start_check(limit, connection)
        if rest is not None and (refusal := await rest):
            raise refusal

    return limited


def _checker_of_user(limit: Limit, user: View) -> Callable[..., Awaitable[None]]:
    from fastapi import Depends

    async def limited_user(
        connection: HTTPConnection, found: Annotated[object, Depends(user)]
    ) -> None:
        rest = _start_check(limit, connection, found)
        if rest is not None and (refusal := await rest):
            raise refusal

    return limited_user


def _with_check(endpoint: View, limit: Limit, is_async: bool) -> View:
    """Wrap an endpoint in a check. FastAPI passes the request for a parameter that this adds."""
    signature = _signature_of(endpoint)
    # FastAPI fills only one parameter of this type.
    own = [each.name for each in signature.parameters.values() if _is_connection(each)]
    name = own[-1] if own else _CONNECTION
    take: Callable[..., Any] = dict.get if own else dict.pop

    def find_connection(*values: object) -> HTTPConnection:
        for value in values:  # Starlette passes it by position
            if isinstance(value, HTTPConnection):
                return value
        raise ConfigError(
            f"limit on {show(endpoint)}: it was called without a request; "
            "a decorator above it must use functools.wraps"
        )

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (connection := take(kwargs, name, None)) is None:
            connection = find_connection(*args, *kwargs.values())
        rest = _start_check(limit, connection)
        if rest is not None and (refusal := await rest):
            raise refusal
        return await endpoint(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (connection := take(kwargs, name, None)) is None:
            connection = find_connection(*args, *kwargs.values())
        if refusal := _start_check(limit, connection, in_thread=True):
            raise refusal
        return endpoint(*args, **kwargs)

    if not own:
        signature = _adding(signature, name, annotation=HTTPConnection)
    wrapper = _in_place_of(endpoint, call_async if is_async else call, signature)
    setattr(wrapper, DECORATORS, (*getattr(endpoint, DECORATORS, ()), limit))
    return wrapper


def _with_dependency(endpoint: View, dependency: RouteLimit, is_async: bool) -> View:
    """Give an endpoint the limit as its last dependency, through a parameter that this adds."""
    signature = _signature_of(endpoint)
    name = f"pyguard_limit_{len(signature.parameters)}"

    def fail() -> NoReturn:
        raise ConfigError(
            f"limit on {show(endpoint)}: only FastAPI can call an endpoint whose limit has user=, "
            "a generator, or a def whose limit has wait="
        )

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(name, _UNKNOWN) is _UNKNOWN:
            fail()
        return await endpoint(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(name, _UNKNOWN) is _UNKNOWN:
            fail()
        return endpoint(*args, **kwargs)

    if (fastapi := sys.modules.get("fastapi")) is None:
        fail()
    signature = _adding(signature, name, default=fastapi.Depends(dependency))
    return _in_place_of(endpoint, call_async if is_async else call, signature)


def _signature_of(endpoint: View) -> Signature:
    """With annotations evaluated: older FastAPI would look up their names in this module."""
    with suppress(Exception):  # a name that is for type checkers alone
        return inspect.signature(endpoint, eval_str=True)
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(endpoint, annotation_format=Format.FORWARDREF)
    return inspect.signature(endpoint)


def _is_connection(parameter: Parameter) -> bool:
    kind = parameter.annotation
    kind, *notes = get_args(kind) if get_origin(kind) is Annotated else [kind]
    if any(hasattr(each, "dependency") for each in (parameter.default, *notes)):
        return False
    return kind is HTTPConnection or (isinstance(kind, str) and kind.endswith("HTTPConnection"))


def _adding(signature: Signature, name: str, **details: Any) -> Signature:
    every = [*signature.parameters.values(), Parameter(name, Parameter.KEYWORD_ONLY, **details)]
    return signature.replace(parameters=sorted(every, key=lambda each: each.kind))


def _in_place_of(endpoint: View, wrapper: Any, signature: Signature) -> View:
    functools.update_wrapper(wrapper, endpoint)
    wrapper.__signature__ = signature
    return wrapper  # type: ignore[no-any-return]
