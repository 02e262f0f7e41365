"""``FlaskGuard``: its set-up, its decorators, and its hooks in an app."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import flask.views
from flask import Blueprint, Flask, current_app, g, has_app_context
from flask.globals import request_ctx
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import RequestRedirect

from pyguard._native.gate import VISIT
from pyguard._native.refusals import Refused
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard
from pyguard.middleware._front import Front, Raw, guard_from, layers
from pyguard.middleware._views import (
    ExemptViews,
    Limit,
    Names,
    RateSetting,
    View,
    ViewLimit,
    label_of,
)
from pyguard.middleware.flask.answering import FlaskMiddleware
from pyguard.middleware.flask.marks import CARRIED, Mark, Marks, Plan

T = TypeVar("T")

_ROUTED_BY = ("REQUEST_METHOD", "PATH_INFO", "HTTP_HOST", "SERVER_NAME", "HTTP_UPGRADE")
_MOST_PLANS = 10_000  # a route may accept any method that a client makes up
_context = request_ctx._get_current_object  # type: ignore[attr-defined]


class FlaskGuard:
    """Guards Flask apps, with ``guard`` or else with what ``app.config["PYGUARD"]`` describes.

        fg = FlaskGuard(guard)
        fg.init_app(app)

    ``user()`` gives the user for ``key="user"``. By default that is Flask-Login's, or ``g.user``.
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
        self._find_user = user or _current_user
        self._names: Names = {}
        self._marks = Marks()
        self._limits: weakref.WeakSet[ViewLimit] = weakref.WeakSet()
        self._kinds: set[str] = set()  # of the marks so far
        self._sites: weakref.WeakSet[_Site] = weakref.WeakSet()
        if app is not None:
            self.init_app(app)

    @property
    def guard(self) -> Guard:
        """That of the current app; outside an app's context, of the latest."""
        for site in self._sites if has_app_context() else ():
            if site.app == current_app:
                return site.middleware.guard
        if self._latest is None:
            raise ConfigError("FlaskGuard has no guard until init_app has read one from an app")
        return self._latest

    def init_app(self, app: Flask) -> None:
        """Guard this app; a second call for it does nothing. Raises ``ConfigError``."""
        sites: list[_Site] = app.extensions.setdefault("pyguard.sites", [])
        if any(site.extension is self for site in sites):
            return
        guard = self._given or guard_from(
            app.config.get("PYGUARD"), 'app.config["PYGUARD"]', name=app.name
        )
        for limit in list(self._limits):
            limit.register(guard)
        # A second layer would charge each request twice.
        same = [site.middleware for site in sites if site.middleware.guard is guard]
        site = _Site(self, app, same[0] if same else _wrap(app, guard))
        sites.append(site)
        self._sites.add(site)
        self._latest = guard
        app.extensions["pyguard"] = self
        site.refresh()

    def limit(self, rate: RateSetting = None, **settings: Any) -> Callable[[T], T]:
        """Limit a view, a class-based view, one of its methods or a blueprint.

            @app.post("/login")
            @fg.limit("5/minute", charge_when=lambda status: status == 401)

        It takes a rule's settings, and ``key="user"``. Views share a bucket through ``name``.
        """
        wanted = Limit(rate, settings, self._names, lambda _: _context().request.view_args or {})

        def decorate(target: Any) -> Any:
            is_blueprint = isinstance(target, Blueprint)
            label = f"{target.import_name}.{target.name}" if is_blueprint else label_of(target)
            limit = wanted.on(label)
            for guard in {self._given, *(site.middleware.guard for site in self._sites)}:
                if guard is not None:
                    limit.register(guard)
            self._limits.add(limit)
            return self._mark(target, limit)

        return decorate

    def exempt(self, target: T) -> T:
        """Spare a view or a blueprint the guard's rules and shedding, but not its own limits.

        @app.get("/healthz")
        @fg.exempt
        """
        return self._mark(target, None)  # type: ignore[no-any-return]

    def _mark(self, target: Any, mark: Mark) -> Any:
        if isinstance(target, type) and issubclass(target, flask.views.View):
            target.dispatch_request = self._wrapped(target.dispatch_request, mark)  # type: ignore[method-assign]
        elif isinstance(target, Blueprint):
            self._marks.add(target, mark)
        elif callable(target) and not isinstance(target, type | Flask):
            self._marks.add(target, mark)
            target = self._wrapped(target, mark)
        else:
            raise ConfigError(f"{show(target)} is not a view, a flask.views.View or a blueprint")
        self._kinds.add("exempt" if mark is None else "late" if mark.is_late else "early")
        for site in self._sites:
            site.refresh()
        return target

    def _wrapped(self, view: View, limit: Mark) -> View:
        def call(*args: Any, **kwargs: Any) -> Any:
            if limit is not None and (visit := self._visit(limit)):
                _raise(limit.check(visit))
            return view(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            if limit is not None and (visit := self._visit(limit)):
                _raise(await limit.check_async(visit))
            return await view(*args, **kwargs)

        wrapper = functools.wraps(view)(call_async if inspect.iscoroutinefunction(view) else call)
        setattr(wrapper, CARRIED, (limit, *getattr(view, CARRIED, ())))
        return wrapper

    def _visit(self, limit: ViewLimit) -> Any:
        """The request's visit, unless it has met the limit already."""
        environ = _context().request.environ
        visit = environ.get(VISIT) or self._visit_from_outside(environ)
        if visit.has_met(limit.identity):
            return None
        if limit.needs_user:
            visit.user = self._find_user()
        return visit

    def _visit_from_outside(self, environ: Raw) -> Any:
        """For a test that calls a view in a request context of its own making."""
        if not any(site.app == current_app for site in self._sites):
            raise ConfigError("a view has a limit, but FlaskGuard.init_app was not given its app")
        Front(self.guard).enter(environ, False, is_exempt=True)
        return environ[VISIT]


def _raise(refusal: Refused | None) -> None:
    if refusal is not None:
        raise refusal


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


class _Site:
    """One extension in one app. Each hook goes in only once something needs it."""

    def __init__(self, extension: FlaskGuard, app: Flask, middleware: FlaskMiddleware) -> None:
        self.extension = extension
        self.app = app
        self.middleware = middleware
        self._plans: dict[tuple[str, str], Plan] = {}
        self._exempt = ExemptViews()
        self._hooks: set[str] = set()

    def refresh(self) -> None:
        self._plans.clear()
        self._exempt.known.clear()
        for kind, hook in (("early", self._hook_early), ("late", self._hook_late)):
            if kind in self.extension._kinds - self._hooks:
                self._hooks.add(kind)
                hook()
        if "exempt" in self.extension._kinds - self._hooks:
            self._hooks.add("exempt")
            other, ours = self.middleware._is_exempt, self._is_exempt
            self.middleware._is_exempt = (lambda e: other(e) or ours(e)) if other else ours

    def _plan(self, endpoint: str, method: str) -> Plan:
        plan = self._plans.get((endpoint, method))
        if plan is None:
            plan = self.extension._marks.plan(self.app, endpoint, method)
            if len(self._plans) < _MOST_PLANS:
                self._plans[endpoint, method] = plan
        return plan

    def _hook_early(self) -> None:
        """Not with before_request: this must come before all of the app's, whenever added."""
        extension, dispatch_with_hooks = self.extension, self.app.full_dispatch_request

        def early() -> Any:
            request = _context().request
            if request.url_rule is not None:
                for limit in self._plan(request.url_rule.endpoint, request.method).early:
                    visit = request.environ.get(VISIT) or extension._visit(limit)
                    if refusal := limit.check(visit):
                        return self.middleware.respond(refusal)
            return dispatch_with_hooks()

        self.app.full_dispatch_request = early  # type: ignore[method-assign]

    def _hook_late(self) -> None:
        extension, dispatch = self.extension, self.app.dispatch_request

        def late() -> Any:
            request = _context().request
            if request.url_rule is not None:
                for limit in self._plan(request.url_rule.endpoint, request.method).late:
                    if visit := extension._visit(limit):
                        _raise(limit.check(visit))
            return dispatch()

        self.app.dispatch_request = late  # type: ignore[method-assign]

    def _is_exempt(self, environ: Any) -> bool:
        key = tuple(map(environ.get, _ROUTED_BY))
        if (known := self._exempt.known.get(key)) is not None:
            return known
        try:
            request = self.app.request_class(environ, populate_request=False)
            endpoint, _ = self.app.create_url_adapter(request).match()  # type: ignore[union-attr]
        except (NotFound, MethodNotAllowed, RequestRedirect):
            return self._exempt.remember(key, False)
        except Exception:  # a bad Host, or a converter that needs a context: Flask will see to it
            return False
        return self._exempt.remember(key, self._plan(endpoint, request.method).is_exempt)
