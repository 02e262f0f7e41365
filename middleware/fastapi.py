"""Limits on the routes of FastAPI and Starlette, behind ``ASGIMiddleware``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from pyguard.config.errors import ConfigError, show
from pyguard.config.rule import RateSetting
from pyguard.guard import Guard
from pyguard.middleware._core.view_keys import native_request
from pyguard.middleware._core.view_limits import Limit, View
from pyguard.middleware._core.view_settings import ViewSettings
from pyguard.middleware._frameworks.fastapi_schema import extend_documents
from pyguard.middleware._frameworks.starlette_limits import RouteLimit

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["RouteLimit", "default_limit", "document_refusals", "limit", "native_request"]


def limit(
    guard: Guard,
    rate: RateSetting = None,
    *,
    user: Callable[..., Any] | None = None,
    override_defaults: bool = True,
    **settings: Unpack[ViewSettings],
) -> RouteLimit:
    """Limit routes, as a decorator or as a dependency. It takes a rule's settings.

        @app.get("/report")
        @limit(guard, "5/minute")
        async def report(): ...

        router = APIRouter(dependencies=[Depends(limit(guard, "5/minute", user=current_user))])

    The decorator is cheaper. It counts a request once the route's dependencies have passed it.
    ``user`` is the dependency that gives the user, and makes ``"user"`` the default key. Without
    it, that key is the user of Starlette's ``AuthenticationMiddleware``, or ``state.user``.
    It replaces any ``default_limit``, unless ``override_defaults`` is false.
    """
    return _route_limit(guard, rate, user, settings, overrides=override_defaults)


def default_limit(
    guard: Guard,
    rate: RateSetting = None,
    *,
    user: Callable[..., Any] | None = None,
    **settings: Unpack[ViewSettings],
) -> RouteLimit:
    """A dependency for an app or a router, which limits each route that has no ``limit``.

    app = FastAPI(dependencies=[Depends(default_limit(guard, "200/day"))])
    """
    return _route_limit(guard, rate, user, settings, is_default=True)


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


def _route_limit(
    guard: Guard, rate: RateSetting, user: View | None, settings: ViewSettings, **flags: Any
) -> RouteLimit:
    if not isinstance(guard, Guard):
        raise ConfigError(f'limit {show(guard)}: give the guard first: limit(guard, "5/minute")')
    settings = settings if user is None else {"key": "user", **settings}
    wanted = Limit(rate, settings, lambda request: native_request(request).path_params, **flags)
    wanted.register(guard)
    return RouteLimit.of(wanted, user)
