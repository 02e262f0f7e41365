"""The WSGI adapter. Admitted requests stay in compiled code; here are the slow paths."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication

from pyguard import waiting
from pyguard._native.gate import VISIT
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard._native.wsgi import Application
from pyguard.guard import Guard
from pyguard.middleware._drain import refusal_body
from pyguard.middleware._front import (
    Front,
    Raw,
    layers,
    meet_django,
    note_error,
    watch_input,
    watched,
)


class WSGIMiddleware(Application):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        self._front = Front(guard)
        self.guard = guard
        super().__init__(app, self._front.gate, self._front)
        meet_django(app)
        if flask := sys.modules.get("flask"):
            for layer in layers(app):
                if isinstance(layer, flask.Flask):
                    self._catch_refusals(layer)

    def _catch_refusals(self, flask_app: Any) -> None:
        """Flask makes its 500 inside ``wsgi_app``, so a refusal in a view never gets this far."""
        note_flask_errors(flask_app)
        if not flask_app.extensions.get("pyguard.sites"):  # FlaskGuard has its own way
            take_flask_refusals(
                flask_app, partial(type(flask_app).handle_user_exception, flask_app)
            )
        if Refused in flask_app.error_handler_spec[None][None]:
            return

        def handle(refusal: Refused) -> object:
            environ = sys.modules["flask"].request.environ
            status, headers, body = self._front.answer_from_view(environ, refusal, asgi=False)
            return flask_app.response_class(iter([body]), status, headers)

        # Not register_error_handler, which an app that has served a request refuses.
        flask_app.error_handler_spec[None][None][Refused] = handle

    def _wait(self, permit: Permit) -> None:
        waiting.wait(permit)

    def _refuse(
        self, permit: Permit, refusal: Refused, start_response: StartResponse, exc_info: Any
    ) -> list[bytes]:
        self._leave(permit.request.raw)
        answer = self._front.answer(permit, refusal)
        start_response(answer.status_line, answer.headers, *([exc_info] if exc_info else []))
        return refusal_body(permit.request.raw, answer.body)

    def _leave(self, environ: Raw) -> None:
        environ.pop(VISIT, None)

    def _watch_input(self, environ: Raw) -> None:
        watch_input(environ)

    def _watch_write(self, environ: Raw, write: Callable[..., Any]) -> Callable[..., Any]:
        return watched(environ, write)


def take_flask_refusals(flask_app: Any, handle: Callable[[Refused], Any]) -> None:
    """Ahead of Flask-RESTful and its like, which make a 500 of any error that they do not know.

    They may be set up later, so this is done again as the first request begins.
    """
    hooks = flask_app.before_request_funcs

    def go_first() -> None:
        handle_other = flask_app.handle_user_exception
        flask_app.handle_user_exception = lambda error: (
            handle(error) if isinstance(error, Refused) else handle_other(error)
        )

    def once() -> None:
        go_first()
        hooks[None] = [hook for hook in hooks[None] if hook is not once]

    go_first()
    hooks[None] = [once, *hooks[None]]


def note_flask_errors(flask_app: Any) -> None:
    """Not from a teardown hook, which every request would pay for."""
    if "pyguard.notes_errors" in flask_app.extensions:  # one app may be wrapped several times
        return
    flask_app.extensions["pyguard.notes_errors"] = True
    make_500 = flask_app.handle_exception

    def handle_exception(*args: Any) -> Any:
        note_error(sys.modules["flask"].request.environ, args[-1])
        return make_500(*args)

    flask_app.handle_exception = handle_exception
