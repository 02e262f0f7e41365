"""Limits on the routes of FastAPI and Starlette, behind ``ASGIMiddleware``."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from starlette.requests import HTTPConnection

from pyguard._native.gate import VISIT
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard
from pyguard.middleware._views import Limit, Names, RateSetting, ViewLimit, label_of, native_request

__all__ = ["limit", "native_request"]

_names: Names = {}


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
    wanted = Limit(rate, settings if user is None else {"key": "user", **settings}, _names)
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
            placed[id(endpoint)] = named or wanted.on(label_of(endpoint or check)), endpoint
        visit.user = found
        if refusal := await placed[id(endpoint)][0].check_async(visit, connection):
            raise refusal

    if user is None:

        async def limited(connection: HTTPConnection) -> None:
            await check(connection, _user_of(connection) if wanted.is_late else None)

        return limited

    from fastapi import Depends

    async def limited_user(
        connection: HTTPConnection, found: Annotated[object, Depends(user)]
    ) -> None:
        await check(connection, found)

    return limited_user


def _user_of(connection: HTTPConnection) -> object:
    return getattr(connection.state, "user", None) or connection.scope.get("user")
