"""``FlaskGuard``: its set-up and its decorators."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, Unpack

import flask.views
from flask import Blueprint, Flask, current_app, g, has_app_context, has_request_context, request
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard.config.errors import ConfigError, show
from pyguard.config.rule import RateSetting
from pyguard.guard import Guard
from pyguard.middleware._core.apps import guard_from, layers
from pyguard.middleware._core.view_limits import Limit, Placement, ViewLimit, identity_of
from pyguard.middleware._core.view_settings import ViewSettings
from pyguard.middleware.flask._answering import FlaskMiddleware
from pyguard.middleware.flask._hooks import AppHooks, wrap_class, wrap_view
from pyguard.middleware.flask._marks import MARK_FOR, MARKED_BY, FlaskLimit, Mark, Marks
from pyguard.middleware.flask._naming import with_name

T = TypeVar("T")


class FlaskGuard:
    """Guards Flask apps, with ``guard`` or else with what ``app.config["PYGUARD"]`` describes.

        fg = FlaskGuard(guard)
        fg.init_app(app)

    ``user`` is a callable that returns the user for ``key="user"``. By default that is
    Flask-Login's ``current_user``, or else ``g.user``.
    """

    def __init__(
        self,
        guard: Guard | None = None,
        app: Flask | None = None,
        *,
        user: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(guard, Guard | None):
            raise ConfigError(f"guard {show(guard)}: must be a pyguard.Guard; an app goes in app=")
        self._given = self._latest = guard
        self._marks = Marks(user or _current_user)
        self._guards: weakref.WeakKeyDictionary[Flask, Guard] = weakref.WeakKeyDictionary()
        self._limits: weakref.WeakSet[Limit] = weakref.WeakSet()
        self._first_views: dict[str, tuple[Hashable, dict[Placement, ViewLimit]]] = {}  # by label
        if app is not None:
            self.init_app(app)

    @property
    def guard(self) -> Guard:
        """The current app's guard; outside an app context, that of the app added last."""
        app: Any = current_app
        guard = self._guards.get(app._get_current_object()) if has_app_context() else None
        if (guard := guard or self._latest) is None:
            raise ConfigError("FlaskGuard has no guard until init_app has read one from an app")
        return guard

    def init_app(self, app: Flask) -> None:
        """Guard this app; a second call for it does nothing. Raises ``ConfigError``."""
        if app in self._guards:
            return
        guard = self._given or guard_from(
            with_name(app.config.get("PYGUARD"), app), 'app.config["PYGUARD"]'
        )
        limits: list[Limit | ViewLimit] = list(self._limits)
        limits += [limit for _, its in self._first_views.values() for limit in its.values()]
        for limit in limits:
            limit.register(guard)
        hooks = AppHooks.of(app)
        if all(middleware.guard is not guard for middleware in hooks.middlewares):
            hooks.attach(_wrap(app, guard))
        self._marks.add_app(app)
        hooks.follow(self._marks)
        self._guards[app] = self._latest = guard
        app.extensions["pyguard"] = self

    def limit(
        self,
        rate: RateSetting = None,
        *,
        override_defaults: bool = True,
        **settings: Unpack[ViewSettings],
    ) -> Callable[[T], T]:
        """Limit a view, a class-based view, one of its methods, a blueprint or a whole app.

            @app.post("/login")
            @fg.limit("5/minute", charge_when=lambda status: status == 401)
            def login(): ...

        It takes a rule's settings, and ``key="user"``. Limits with one ``name`` share buckets.
        It replaces any ``default_limit``, unless ``override_defaults`` is false.
        """
        limit = FlaskLimit(rate, settings, self._marks, overrides=override_defaults)

        def decorate(target: Any) -> Any:
            _check_is_target(target)
            return self._mark(target, self._place(limit, target, _scope_label(target)))

        setattr(decorate, MARK_FOR, limit.on)
        return decorate

    def default_limit(
        self,
        scope: Flask | Blueprint,
        rate: RateSetting = None,
        *,
        override_defaults: bool = True,
        **settings: Unpack[ViewSettings],
    ) -> None:
        """Give a separate limit to each route of an app or a blueprint that has none of its own.

            fg.default_limit(app, "200/day")

        A blueprint's default replaces the app's, unless ``override_defaults`` is false.
        """
        if (label := _scope_label(scope)) is None:
            raise ConfigError(f"default_limit {show(scope)}: give an app or a blueprint first")
        limit = FlaskLimit(
            rate, settings, self._marks, overrides=override_defaults, is_default=True
        )
        self._mark(scope, self._place(limit, scope, f"{label}-default"))

    def exempt(self, target: T) -> T:
        """Exempt a view or blueprint from the guard's rules and shedding, not its own limits.

        @app.get("/healthz")
        @fg.exempt
        def health(): ...
        """
        if isinstance(target, Flask):
            raise ConfigError(f"{show(target)}: to exempt a whole app, give Guard(enabled=False)")
        _check_is_target(target)
        return self._mark(target, None)  # type: ignore[no-any-return]

    setattr(exempt, MARK_FOR, lambda view: None)

    def _place(self, limit: Limit, target: object, label: str | None) -> Placement:
        placement = limit.on(target, label)
        if not _is_serving():
            named = self._name_early(placement, target)
            for guard in {self._given, *self._guards.values()}:
                if guard is not None:
                    (named or limit).register(guard)
            self._limits.add(limit)
        return placement

    def _name_early(self, placement: Placement, target: object) -> ViewLimit | None:
        """Name a limit before the routes are known, so that it is registered at start-up.

        Returns ``None`` for a later view of the same label, whose names depend on the routes.
        """
        view = (identity_of(target), self._marks.apps)  # a factory's next run decorates it anew
        first, limits = self._first_views.setdefault(placement.label, (view, {}))
        if placement.limit.named or first != view:
            return None
        if placement not in limits:
            name = self._marks.allocator.free_name(placement, {it.name for it in limits.values()})
            limits[placement] = ViewLimit(placement.limit, name)
        return limits[placement]

    def _mark(self, target: Any, mark: Mark) -> Any:
        is_function = not isinstance(target, type | Blueprint | Flask)
        # Some frameworks decorate a method anew for each request, and call what they get.
        if not (is_function and _is_serving()):
            self._marks.add(target, mark)
            for app in list(self._guards):
                AppHooks.of(app).refresh()
        if isinstance(target, type):
            setattr(target, MARKED_BY, self._marks)
            if mark is not None:
                wrap_class(target, self._marks)
        return wrap_view(target, mark, self._marks) if is_function else target


def _check_is_target(target: object) -> None:
    is_view = issubclass(target, flask.views.View) if isinstance(target, type) else callable(target)
    if not (is_view or isinstance(target, Blueprint)):
        raise ConfigError(f"{show(target)} is not a view, a flask.views.View or a blueprint")


def _scope_label(target: object) -> str | None:
    if isinstance(target, Blueprint):
        return f"{target.import_name}.{target.name}"
    return "app" if isinstance(target, Flask) else None


def _is_serving() -> bool:
    return has_request_context() and CONTEXT_KEY in request.environ


def _current_user() -> object:
    if hasattr(current_app, "login_manager"):
        import flask_login  # type: ignore[import-not-found, import-untyped, unused-ignore]

        if getattr(flask_login.current_user, "is_authenticated", False):
            return flask_login.current_user
    return g.get("user")


def _wrap(app: Flask, guard: Guard) -> FlaskMiddleware:
    """Inside any ProxyFix, so that the guard and the app agree on who the client is."""
    fixes = [layer for layer in layers(app.wsgi_app) if isinstance(layer, ProxyFix)]
    holder, attribute = (fixes[-1], "app") if fixes else (app, "wsgi_app")
    middleware = FlaskMiddleware(getattr(holder, attribute), guard, app)
    setattr(holder, attribute, middleware)
    return middleware
