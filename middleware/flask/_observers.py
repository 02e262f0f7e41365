"""Tells whether any code of a Flask app would see a rule's refusal.

If none would, the answer needs no request context, which costs six times as much as the rest. An
app may gain a handler or hook at any time, so each refusal looks again.
"""

from functools import cache
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

from flask import Flask, Response, signals
from werkzeug.exceptions import HTTPException, default_exceptions

from pyguard._native.base.refusals import Refused

# What the end of a request calls, and a subclass or a tracer may have replaced.
_METHODS = (
    *("request_context", "app_context", "make_response", "finalize_request", "process_response"),
    *("do_teardown_request", "do_teardown_appcontext"),
)
_SIGNALS: tuple[Any, ...] = (
    *(signals.request_finished, signals.request_tearing_down),
    *(signals.appcontext_pushed, signals.appcontext_tearing_down, signals.appcontext_popped),
)
_methods_of = attrgetter(*_METHODS)


def http_error_for(status: int) -> type[HTTPException]:
    """The class of the error that an app's handlers get for a refusal with this status."""
    return default_exceptions.get(status) or default_exceptions[503]


class Observers:
    """The handlers, hooks, signal receivers and overridden methods of one app."""

    def __init__(self, app: Flask) -> None:
        self._app = app
        methods = _methods_of(app)
        self._flasks_own = methods if all(map(_is_flasks_own, methods)) else None
        # Flask 2.2 has signals only with blinker.
        self._signals = [signal for signal in _SIGNALS if hasattr(signal, "receivers")]

    def would_see(self, refusal: Refused) -> bool:
        """It errs towards true: a blueprint's hook counts for the routes of the whole app."""
        app = self._app
        if (
            any(app.after_request_funcs.values())
            or any(app.teardown_request_funcs.values())
            or app.teardown_appcontext_funcs
            or app.response_class is not Response
            or (methods := _methods_of(app)) != self._flasks_own
            or {*map(type, methods)} != {MethodType}  # a proxy is equal to what it wraps
        ):
            return True
        for signal in self._signals:
            if signal.receivers and signal.has_receivers_for(app):
                return True
        return self.has_handler_for(refusal)

    def has_handler_for(self, refusal: Refused) -> bool:
        """Whether the app or any blueprint has an error handler that would get this refusal."""
        kind: type = type(refusal)
        status, kinds = _handled_as(kind, refusal.status)
        for handlers in [*self._app.error_handler_spec.values()]:  # another thread may add one
            if handlers.get(status) or not kinds.isdisjoint(handlers.get(None, ())):
                return True
        return False


@cache
def _handled_as(kind: type, status: int) -> tuple[int | None, frozenset[type]]:
    """The status and the classes whose handlers get such a refusal."""
    error = http_error_for(status)
    return error.code, frozenset((*kind.__mro__, *error.__mro__)) - {Exception}


def _is_flasks_own(method: Any) -> bool:
    # By its globals, since ``functools.wraps`` copies ``__module__``. A proxy has another type.
    function = method.__func__ if type(method) is MethodType else None
    return type(function) is FunctionType and function.__globals__.get("__name__") == "flask.app"
