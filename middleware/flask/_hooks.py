"""The hooks and view wrappers that apply each request's plan in a Flask app."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from flask import Flask, current_app, request
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import RequestRedirect

from pyguard._native.gate.gate import CONTEXT_KEY, RequestContext
from pyguard.config.errors import ConfigError
from pyguard.middleware._core.exemptions import ExemptViews
from pyguard.middleware._core.view_limits import View, ViewLimit
from pyguard.middleware._frameworks.flask_errors import hook_flask, intercept
from pyguard.middleware.flask._answering import FlaskMiddleware, raise_early
from pyguard.middleware.flask._marks import CARRIED, Mark, Marks
from pyguard.middleware.flask._plans import Plan, Plans

_HOOKS = "pyguard.hooks"  # in app.extensions
_CHECKED_EARLY = "_pyguard_checked_early"  # an attribute of a request: placements already checked
_IS_WRAPPED = "_pyguard_checks_class_limits"  # an attribute of a dispatch_request
_ROUTED_BY = ("REQUEST_METHOD", "PATH_INFO", "HTTP_HOST", "SERVER_NAME", "HTTP_UPGRADE")
_request = request._get_current_object  # type: ignore[attr-defined]
_app = current_app._get_current_object  # type: ignore[attr-defined]

Pending = tuple[ViewLimit, RequestContext] | None


class AppHooks:
    """The hooks of one app. Plans are made at its first request, when all routes exist."""

    def __init__(self, app: Flask) -> None:
        self.app = app
        self.marks: list[Marks] = []
        self.middlewares: list[FlaskMiddleware] = []  # from the inside out
        self._plans: Plans | None = None
        self._planning = threading.RLock()
        self._exempt = ExemptViews()
        self._is_hooked = False  # for a WSGIMiddleware, in an app that init_app was not given

    @classmethod
    def of(cls, app: Flask) -> "AppHooks":
        hooks: AppHooks = app.extensions.get(_HOOKS) or app.extensions.setdefault(_HOOKS, cls(app))
        return hooks

    def attach(self, middleware: FlaskMiddleware) -> None:
        self.middlewares.append(middleware)
        self.refresh()

    def follow(self, marks: Marks) -> None:
        if marks not in self.marks:
            self.marks.append(marks)
            self.refresh()

    def refresh(self) -> None:
        """Drop the plans, so that the next request makes new ones before it passes the gate."""
        self._plans = None
        for middleware in self.middlewares:
            middleware._is_exempt = self._first_request
        if self.middlewares:  # a test may dispatch a request that has passed none of them
            self._set_first_hook(is_needed=True)

    @property
    def plans(self) -> Plans:
        if (plans := self._plans) is None or not plans.is_current:
            with self._planning:
                if (plans := self._plans) is None or not plans.is_current:
                    plans = self._plans = self._plan_all()
        return plans

    def _plan_all(self) -> Plans:
        # Apps of one extension share ``#N`` names, so name the earlier apps' limits first.
        for earlier in self.marks[0].take_apps_before(self.app):
            Plans(earlier, AppHooks.of(earlier).marks)
        plans = Plans(self.app, self.marks)
        for view in list(self.app.view_functions.values()):
            view_class = getattr(view, "view_class", None)
            if any(plans.on_class(view_class)):  # a subclass may have its own dispatch_request
                wrap_class(view_class, self.marks[0])
        self._exempt.known.clear()
        if self.middlewares:
            for limit in plans.table.limits:
                limit.view_rule_in(self.middlewares[0].guard)
            self._add_hooks(plans)
        return plans

    def _first_request(self, environ: Any) -> bool:
        has_exemptions = self.plans.has_exemptions
        for middleware in self.middlewares:
            middleware._is_exempt = self._is_exempt if has_exemptions else None
        return has_exemptions and self._is_exempt(environ)

    def _add_hooks(self, plans: Plans) -> None:
        """Edit Flask's hook lists directly: order matters, and the app may already be serving."""
        intercept(self.app)
        self._set_first_hook(is_needed=plans.has_early_limits)
        last = self.app.before_request_funcs
        for scope in plans.late_scopes:
            others = [
                hook for hook in last[scope] if getattr(hook, "func", None) != self._after_hooks
            ]
            last[scope] = [*others, functools.partial(self._after_hooks, scope)]

    def _set_first_hook(self, *, is_needed: bool) -> None:
        """Add or remove the first hook. Flask spends microseconds even on one that is idle."""
        first = self.app.url_value_preprocessors
        others = [hook for hook in first[None] if hook != self._before_hooks]
        first[None] = [self._before_hooks, *others] if is_needed else others

    def _before_hooks(self, endpoint: str | None, values: object) -> None:
        current = _request()
        early = self._plan(endpoint, current.method).early
        for limit in early.values():
            if refusal := limit.check(current.environ.get(CONTEXT_KEY) or self._context(current)):
                raise_early(refusal)
        setattr(current, _CHECKED_EARLY, early)

    def _after_hooks(self, scope: str | None) -> None:
        """Check late limits. Each scope has this as its last hook, and the innermost acts."""
        current = _request()
        if current.url_rule is None or current.blueprint != scope:
            return
        is_options = current.method == "OPTIONS" and self._runs_view_for_options(current.url_rule)
        if is_options and (refusal := self._context(current).before_view()):
            raise refusal
        for placement, limit in self._plan(current.endpoint, current.method).late:
            if (found := self.pending(placement, limit)) and (refusal := limit.check(found[1])):
                raise refusal

    def _runs_view_for_options(self, rule: Any) -> bool:
        """Whether OPTIONS reaches the view, and not Flask or Flask-CORS's ``@cross_origin``."""
        required = getattr(self.app.view_functions.get(rule.endpoint), "required_methods", ())
        return not getattr(rule, "provide_automatic_options", False) and "OPTIONS" not in required

    def _plan(self, endpoint: str | None, method: str) -> Plan:
        plans = self._plans
        return (plans and plans.known.get((endpoint, method))) or self.plans.of(endpoint, method)

    def pending(self, placement: Any, limit: ViewLimit | None = None) -> Pending:
        """A placement's limit and the request context, or None if it was already checked."""
        current = _request()
        context = self._context(current)
        if not (self.middlewares or self._is_hooked):  # other middleware may have hidden the app
            hook_flask(self.app, context.adapter)
            intercept(self.app)
            self._is_hooked = True
        if limit is None:
            rule = current.url_rule
            view = self._plan(rule and rule.endpoint, current.method).view
            limit = (self._plans or self.plans).table.find(placement, view, context)
        if context.has_applied(limit.identity):
            return None
        if limit.needs_user:
            context.user = placement.limit.marks.find_user()
        return limit, context

    def _context(self, current: Any) -> RequestContext:
        """The request's context. One is created for a test that calls a view directly."""
        environ = current.environ
        if (context := environ.get(CONTEXT_KEY)) is not None:
            return context  # type: ignore[no-any-return]
        if not self.middlewares:
            raise ConfigError("a view has a limit, but FlaskGuard.init_app was not given its app")
        self.middlewares[0].adapter.admit(environ, False, is_exempt=True)
        return environ[CONTEXT_KEY]  # type: ignore[no-any-return]

    def _is_exempt(self, environ: Any) -> bool:
        key = tuple(map(environ.get, _ROUTED_BY))
        if (known := self._exempt.known.get(key)) is not None:
            return known
        try:
            early = self.app.request_class(environ, populate_request=False)
            endpoint, _ = self.app.create_url_adapter(early).match()  # type: ignore[union-attr]
        except (NotFound, MethodNotAllowed, RequestRedirect):
            return self._exempt.remember(key, False)
        except Exception:  # a bad Host, or a converter that needs a context: left to Flask
            return False
        return self._exempt.remember(key, self._plan(endpoint, early.method).is_exempt)


def _current_hooks(marks: Marks) -> AppHooks:
    """The current app's hooks. An app with only ``WSGIMiddleware`` gets them too."""
    hooks: AppHooks = _app().extensions.get(_HOOKS) or AppHooks.of(_app())
    if not hooks.marks:
        hooks.follow(marks)
    return hooks


def wrap_view(view: View, mark: Mark, marks: Marks) -> View:
    """Wrap a view, so that a late limit is checked at its place among the decorators."""

    def pending(args: tuple[Any, ...]) -> tuple[Pending, ...]:
        if mark is None or mark in getattr(_request(), _CHECKED_EARLY, ()):
            return ()
        return (_current_hooks(marks).pending(mark),)

    wrapper = _wrap(view, pending)
    setattr(wrapper, CARRIED, (mark, *getattr(view, CARRIED, ())))
    return wrapper


def wrap_class(view_class: Any, marks: Marks) -> None:
    """Wrap ``dispatch_request`` once, to check all the class's limits inside ``decorators``."""

    def pending(args: tuple[Any, ...]) -> Iterator[Pending]:
        hooks = _current_hooks(marks)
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
