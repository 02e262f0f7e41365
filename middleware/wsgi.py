"""The WSGI adapter. Admitted requests stay in compiled code; here are the slow paths."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication

from pyguard._native.gate import VISIT
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard._native.wsgi import Application
from pyguard.guard import Guard
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.drain import refusal_body
from pyguard.middleware._core.errors import Raw, watch_input, watched
from pyguard.middleware._flask_errors import meet_flask
from pyguard.middleware._front import meet_django


class WSGIMiddleware(Application):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        self._adapter = self._front = Adapter(guard)
        self.guard = guard
        super().__init__(app, self._adapter.gate, self._adapter)
        meet_django(app)
        if flask := sys.modules.get("flask"):
            for layer in layers(app):
                if isinstance(layer, flask.Flask):
                    self._catch_refusals(layer)

    def _catch_refusals(self, flask_app: Any) -> None:
        """Flask makes its 500 inside ``wsgi_app``, so a refusal in a view never gets this far."""
        by_handlers = partial(type(flask_app).handle_user_exception, flask_app)
        if not meet_flask(flask_app, by_handlers):
            return
        if Refused in flask_app.error_handler_spec[None][None]:
            return

        def handle(refusal: Refused) -> object:
            environ = sys.modules["flask"].request.environ
            status, headers, body = self._adapter.answer_from_view(environ, refusal, asgi=False)
            return flask_app.response_class(iter([body]), status, headers)

        # Not register_error_handler, which an app that has served a request refuses.
        flask_app.error_handler_spec[None][None][Refused] = handle

    def _wait(self, permit: Permit) -> None:
        self._adapter.wait(permit)

    def _refuse(
        self, permit: Permit, refusal: Refused, start_response: StartResponse, exc_info: Any
    ) -> list[bytes]:
        self._leave(permit.request.raw)
        answer = self._adapter.refuse(permit, refusal)
        start_response(answer.status_line, answer.headers, *([exc_info] if exc_info else []))
        return refusal_body(permit.request.raw, answer.body)

    def _leave(self, environ: Raw) -> None:
        environ.pop(VISIT, None)

    def _watch_input(self, environ: Raw) -> None:
        watch_input(environ)

    def _watch_write(self, environ: Raw, write: Callable[..., Any]) -> Callable[..., Any]:
        return watched(environ, write)
