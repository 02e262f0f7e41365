"""The WSGI adapter's slow paths. An admitted request stays in compiled code."""

import sys
from collections.abc import Callable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication

from pyguard._native.adapters.wsgi import WSGIFastPath
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import Permit
from pyguard.guard import Guard
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.django_errors import hook_django
from pyguard.middleware._core.drain import refusal_body
from pyguard.middleware._core.errors import Raw, watch_input


class WSGIMiddleware(WSGIFastPath):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        self._adapter = Adapter(guard)
        self.guard = guard
        super().__init__(app, self._adapter.gate, self._adapter)
        hook_django(app)
        if flask := sys.modules.get("flask"):
            for layer in layers(app):
                if isinstance(layer, flask.Flask):
                    self._catch_refusals(layer)

    def _catch_refusals(self, app: Any) -> None:
        """Flask would log a refusal as an error, or give it to the app's handler for those."""
        import flask

        from pyguard.middleware._core.flask_errors import catch_refusals, own_handlers

        def respond(refusal: Refused) -> object:
            answer = self._adapter.answer_from_view(flask.request.environ, refusal, asgi=False)
            for scope in (*flask.request.blueprints, None):
                for handler in own_handlers(app, scope, type(refusal), None):
                    response = app.make_response(app.ensure_sync(handler)(refusal))
                    response.headers.extend(answer.essential_headers(response.headers))
                    return response
            return app.response_class([answer.body], answer.status, answer.headers)

        catch_refusals(app, respond)

    def _refuse(
        self, permit: Permit, refusal: Refused, start_response: StartResponse, exc_info: Any
    ) -> list[bytes]:
        return self._send(permit, self._adapter.refuse(permit, refusal), start_response, exc_info)

    def _send(
        self, permit: Permit, answer: Answer, start_response: StartResponse, exc_info: Any
    ) -> list[bytes]:
        self._leave(permit.request.raw)
        # uWSGI takes a second start_response without exc_info, and with it loses the body.
        if exc_info and "uwsgi.version" not in permit.request.raw:
            start_response(answer.status_line, answer.headers, exc_info)
        else:
            start_response(answer.status_line, answer.headers)
        return refusal_body(permit.request.raw, answer.body)

    def _leave(self, environ: Raw) -> None:
        environ.pop(CONTEXT_KEY, None)

    def _review(
        self, permit: Permit, status: int, headers: HeaderList, errors: Any, exc_info: Any
    ) -> Answer | None:
        """Check an error response for a refusal. Returns the answer to send instead, if any."""
        adapter = self._adapter
        refusal = adapter.refusal_behind(permit, status, errors, exc_info and exc_info[1])
        if refusal is None:
            return None
        if status == 500:
            return adapter.replace(permit, refusal, headers)
        answer = adapter.answer_from_view(permit.request.raw, refusal, asgi=False)
        headers += answer.essential_headers(headers)
        return None

    def _forget_headers(self, *parts_of_server: object) -> None:
        """Clear gunicorn's headers, which a second ``start_response`` would add to."""
        for part in parts_of_server:
            response: Any = getattr(part, "__self__", None)
            if type(response).__module__.startswith("gunicorn.") and not response.headers_sent:
                response.headers, response.response_length = [], None

    def _watch_input(self, environ: Raw) -> None:
        watch_input(environ)

    def _watch_write(
        self, permit: Permit, status: int, write: Callable[[bytes], Any]
    ) -> Callable[[bytes], Any]:
        def watched(data: bytes) -> Any:
            permit.answered(status)
            try:
                return write(data)
            except Exception:
                permit.abandoned()
                raise

        return watched
