"""Limits on the routes of FastAPI and Starlette, behind ``ASGIMiddleware``."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from starlette.requests import HTTPConnection

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard.config.errors import ConfigError, show
from pyguard.config.rule import RateSetting
from pyguard.guard import Guard
from pyguard.middleware._core.view_keys import native_request
from pyguard.middleware._core.view_limits import Limit, View
from pyguard.middleware._core.view_settings import ViewSettings
from pyguard.middleware._frameworks.fastapi_schema import extend_documents
from pyguard.middleware._frameworks.starlette_routes import Dependency, find_limit

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["default_limit", "document_refusals", "limit", "native_request"]


def limit(
    guard: Guard,
    rate: RateSetting = None,
    *,
    user: Callable[..., Any] | None = None,
    override_defaults: bool = True,
    **settings: Unpack[ViewSettings],
) -> Callable[..., Awaitable[None]]:
    """A dependency that limits each route that has it. It takes a rule's settings.

        @app.get("/report", dependencies=[Depends(limit(guard, "5/minute", user=current_user))])
        def report(): ...

    ``user`` is the dependency that gives the user, and makes ``"user"`` the default key. Without
    it, that key is the user of Starlette's ``AuthenticationMiddleware``, or ``state.user``.
    It replaces any ``default_limit``, unless ``override_defaults`` is false.
    """
    return _dependency(guard, rate, user, settings, overrides=override_defaults)


def default_limit(
    guard: Guard,
    rate: RateSetting = None,
    *,
    user: Callable[..., Any] | None = None,
    **settings: Unpack[ViewSettings],
) -> Callable[..., Awaitable[None]]:
    """A dependency for an app or a router, which limits each route that has no ``limit``.

    app = FastAPI(dependencies=[Depends(default_limit(guard, "200/day"))])
    """
    return _dependency(guard, rate, user, settings, is_default=True)


def document_refusals(app: "FastAPI", guard: Guard) -> None:
    """Add the 429 and 503 to the app's OpenAPI document, on the routes that can be refused.

        document_refusals(app, guard)

    Routes may be added afterwards, but mount any other app first. A status that a route describes
    already is left as it is.
    """
    if not (callable(getattr(app, "openapi", None)) and isinstance(guard, Guard)):
        raise ConfigError(
            f"document_refusals {show(app)}, {show(guard)}: give a FastAPI app and then its guard"
        )
    extend_documents(app, guard)


def _dependency(
    guard: Guard, rate: RateSetting, user: View | None, settings: ViewSettings, **flags: Any
) -> Dependency:
    if not isinstance(guard, Guard):
        raise ConfigError(f'limit {show(guard)}: give the guard first: limit(guard, "5/minute")')
    settings = settings if user is None else {"key": "user", **settings}
    wanted = Limit(rate, settings, lambda request: native_request(request).path_params, **flags)
    wanted.register(guard)

    async def check(connection: HTTPConnection, found: object) -> None:
        context = connection.scope.get(CONTEXT_KEY)
        if context is None:
            raise ConfigError("limit needs app.add_middleware(ASGIMiddleware, guard=guard)")
        context.user = found
        its = find_limit(wanted, connection.scope, context)
        if its is not None and (refusal := await its.check_async(context, connection)):
            raise refusal

    if user is None:

        async def limited(connection: HTTPConnection) -> None:
            await check(connection, _user_of(connection) if wanted.is_late else None)

        return Dependency.of(limited, wanted)

    from fastapi import Depends

    async def limited_user(
        connection: HTTPConnection, found: Annotated[object, Depends(user)]
    ) -> None:
        await check(connection, found)

    return Dependency.of(limited_user, wanted)


def _user_of(connection: HTTPConnection) -> object:
    return getattr(connection.state, "user", None) or connection.scope.get("user")
