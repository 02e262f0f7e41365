"""Intercepts a view's errors in Flask, which turns them into a 500 inside ``wsgi_app``.

Import it only once Flask is in use.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from flask import Flask, Response, got_request_exception, request
from werkzeug.exceptions import HTTPException

from pyguard._native.base.refusals import Refused
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.answers import Answer
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.errors import note_error, refusal_in

Handler = Callable[[Any], Any]

_ANSWER = "pyguard.answer"  # in app.extensions


def hook_flask(wrapped: object, adapter: Adapter) -> None:
    """Answer the refusals of each Flask app in ``wrapped``, which would log them as errors."""
    for layer in layers(wrapped):
        if isinstance(layer, Flask):
            catch_refusals(layer, partial(_respond, layer, adapter))


def _respond(app: Flask, adapter: Adapter, refusal: Refused) -> Response:
    adapter.spans.start_in_flask(app, request.environ)
    answer = adapter.answer_from_view(request.environ, refusal, asgi=False)
    for scope in (*request.blueprints, None):
        for handler in own_handlers(app, scope, type(refusal), None):
            return make_response(app, answer, (handler, refusal))
    return make_response(app, answer, None)


def make_response(app: Flask, answer: Answer, found: tuple[Handler, Exception] | None) -> Response:
    """The response of the handler that was ``found`` to its error, or else the ``answer``."""
    if found is None:
        return app.response_class([answer.body], answer.status, answer.headers)
    handler, error = found
    response = app.make_response(app.ensure_sync(handler)(error))
    response.headers.extend(answer.essential_headers(response.headers))
    return response


def catch_refusals(app: Flask, answer: Callable[[Refused], Any], *, replace: bool = False) -> None:
    """Have ``answer`` make the response to each refusal that the app raises, wrapped or not.

    The first caller is nearest to the views, so its ``answer`` stays unless a later one passes
    ``replace``.
    """
    is_new = _ANSWER not in app.extensions
    if is_new or replace:
        app.extensions[_ANSWER] = answer
    if not is_new:
        return
    with suppress(RuntimeError):  # Flask 2.2 has signals only with blinker
        got_request_exception.connect(_note, app)
    hooks = app.url_value_preprocessors

    def once(endpoint: object, values: object) -> None:
        intercept(app)
        hooks[None] = [hook for hook in hooks[None] if hook is not once]

    # The app's handlers and extensions are not all there until its first request.
    hooks[None] = [once, *hooks[None]]


def intercept(app: Flask) -> None:
    """Wrap each error handler that would treat a refusal as a failure. Safe to call again."""
    # Not register_error_handler, which an app that has served a request refuses.
    app.error_handler_spec[None][None].setdefault(Exception, _Interceptor(app, None))
    for by_status in list(app.error_handler_spec.values()):
        handlers = by_status.get(None, {})
        for kind, handler in list(handlers.items()):
            gets_refusals = kind is Exception or issubclass(kind, Refused)
            if gets_refusals and not isinstance(handler, _Interceptor):
                handlers[kind] = _Interceptor(app, handler)
    replaced = vars(app).get("handle_user_exception")
    if replaced is not None and not isinstance(replaced, _Bypass):
        vars(app)["handle_user_exception"] = _Bypass(app, replaced)


def own_handlers(
    app: Flask, scope: str | None, error: type, status: int | None
) -> Iterator[Handler]:
    """The handlers of the app (``None``) or a blueprint for ``error``, except for ``Exception``."""
    handlers = app.error_handler_spec.get(scope, {}).get(status, {})
    for kind in error.__mro__:
        if kind is not Exception and (handler := handlers.get(kind)) is not None:
            yield handler.own if isinstance(handler, _Interceptor) else handler  # type: ignore[misc]


def _note(app: Flask, exception: BaseException, **_: object) -> None:
    note_error(request.environ, exception)


class _Interceptor:
    """An error handler that answers refusals, and leaves other errors to the app or to Flask."""

    def __init__(self, app: Flask, own: Handler | None) -> None:
        self._app = app
        self.own = own

    def __call__(self, error: Exception) -> Any:
        app = self._app
        if (refusal := refusal_in(error)) is not None:
            return app.extensions[_ANSWER](refusal)
        if self.own is not None:
            return app.ensure_sync(self.own)(error)
        is_the_500 = getattr(error, "original_exception", None) is not None
        if isinstance(error, HTTPException) and (is_the_500 or not app.trap_http_exception(error)):
            return error
        raise error


class _Bypass:
    """Takes refusals past an extension that has replaced ``handle_user_exception``.

    Flask-RESTful and Flask-RESTX do, to make a 500 of every error before any hook can see it.
    """

    def __init__(self, app: Flask, replaced: Callable[..., Any]) -> None:
        self._app = app
        self._replaced = replaced

    def __call__(self, *args: Any) -> Any:
        if refusal_in(args[-1]) is None:
            return self._replaced(*args)
        return type(self._app).handle_user_exception(self._app, *args)
