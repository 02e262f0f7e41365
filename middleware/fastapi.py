"""Limits on the routes of FastAPI and Starlette, behind ``ASGIMiddleware``."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from starlette.requests import HTTPConnection

from pyguard._native.gate import VISIT
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard
from pyguard.middleware._views import Limit, Names, RateSetting, ViewLimit, label_of, native_request

__all__ = ["limit", "native_request"]

_names: Names = {}


class _Dependency(partial[Awaitable[None]]):
    """FastAPI sees through a partial to the coroutine function, and awaits what this returns."""

    wanted: Limit

    def __call__(self, /, *args: Any, **kwargs: Any) -> Awaitable[None]:
        if args and callable(args[0]):  # above the route's decorator, it would do nothing
            raise ConfigError(
                "limit is not a decorator; give the route dependencies=[Depends(limit(...))]"
            )
        return super().__call__(*args, **kwargs)


def limit(
    guard: Guard,
    rate: RateSetting = None,
    *,
    user: Callable[..., Any] | None = None,
    **settings: Any,
) -> Callable[..., Awaitable[None]]:
    """A dependency that limits each route that has it. It takes a rule's settings.

        @app.get("/report", dependencies=[Depends(limit(guard, "5/minute", user=current_user))])

    ``user`` is the dependency that gives the user, and makes ``"user"`` the default key. Without
    it, that key is the user of Starlette's ``AuthenticationMiddleware``, or ``state.user``.
    """
    if not isinstance(guard, Guard):
        raise ConfigError(f'limit {show(guard)}: give the guard first: limit(guard, "5/minute")')
    settings = settings if user is None else {"key": "user", **settings}
    wanted = Limit(rate, settings, _names, lambda request: native_request(request).path_params)
    named = None if wanted.name is None else wanted.on("")
    if named is not None:
        named.register(guard)
    elif wanted.rule.adaptive and guard._settings.overload is None:
        guard._roster.check_view(wanted.rule)
    placed: dict[int, tuple[ViewLimit, object]] = {}

    async def check(connection: HTTPConnection, found: object) -> None:
        visit = connection.scope.get(VISIT)
        if visit is None:
            raise ConfigError("limit needs app.add_middleware(ASGIMiddleware, guard=guard)")
        endpoint = connection.scope.get("endpoint")
        if id(endpoint) not in placed:
            _name_in_order(connection.scope.get("app"), label_of(endpoint or check))
            placed[id(endpoint)] = named or wanted.on(label_of(endpoint or check)), endpoint
        visit.user = found
        if refusal := await placed[id(endpoint)][0].check_async(visit, connection):
            raise refusal

    if user is None:

        async def limited(connection: HTTPConnection) -> None:
            await check(connection, _user_of(connection) if wanted.is_late else None)

        return _dependency(limited, wanted)

    from fastapi import Depends

    async def limited_user(
        connection: HTTPConnection, found: Annotated[object, Depends(user)]
    ) -> None:
        await check(connection, found)

    return _dependency(limited_user, wanted)


def _dependency(function: Callable[..., Awaitable[None]], wanted: Limit) -> _Dependency:
    dependency = _Dependency(function)
    # Older FastAPI asks only whether this attribute is a coroutine function. Calls ignore it.
    vars(dependency).update(wanted=wanted, __call__=function)
    return dependency


def _name_in_order(app: Any, label: str) -> None:
    """Number the limits of routes with one label as declared, so that all workers agree.

    In the order of requests, a limit would have another bucket in another worker.
    """
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(getattr(app, "routes", ())):
        with suppress(AttributeError):  # a route that has no dependencies, such as a mount
            if label_of(route.endpoint) == label:
                for wanted in _limits_in(route.dependant):
                    wanted.on(label)


def _limits_in(dependant: Any) -> Iterator[Limit]:
    for each in dependant.dependencies:
        yield from _limits_in(each)
    if isinstance(dependant.call, _Dependency):
        yield dependant.call.wanted


def _user_of(connection: HTTPConnection) -> object:
    return getattr(connection.state, "user", None) or connection.scope.get("user")
