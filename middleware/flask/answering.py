"""Sends refusals through a Flask app's error handlers and ``after_request`` hooks."""

from collections.abc import Callable
from typing import Any
from wsgiref.types import StartResponse

from flask import Flask, Response, request
from werkzeug.exceptions import ServiceUnavailable, TooManyRequests

from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer
from pyguard.guard import Guard
from pyguard.logs import forgiving
from pyguard.middleware._drain import after_refusal
from pyguard.middleware._flask_errors import meet_flask
from pyguard.middleware.wsgi import WSGIMiddleware

_KEPT = ("Retry-After", "Cache-Control", "Access-Control-Expose-Headers")


class FlaskMiddleware(WSGIMiddleware):
    def __init__(self, inner: Any, guard: Guard, flask_app: Flask) -> None:
        super().__init__(inner, guard)
        self._flask = flask_app
        # Hooks may count on a before_request, which a refused request never gets to.
        what = "an error handler or hook of the app, given a refusal,"
        self._try = forgiving(lambda make: make(), what, None, "the usual answer is sent")
        meet_flask(flask_app, self._handle)

    def _catch_refusals(self, flask_app: Any) -> None:
        """No handler is registered, since it would hide the app's own."""

    def respond(self, refusal: Refused) -> Response:
        """The finished response to a request that is refused before its view."""
        response: Response | None = self._try(lambda: self._finished(refusal))
        return self._drained(self._plain(self._usual(refusal))) if response is None else response

    def _finished(self, refusal: Refused) -> Response:
        return self._flask.finalize_request(self._handle(refusal))

    def _refuse(
        self, permit: Permit, refusal: Refused, start_response: StartResponse, exc_info: Any
    ) -> Any:
        environ: Any = permit.request.raw

        def through_app() -> Response:
            with self._flask.request_context(environ):
                return self._finished(refusal)

        is_ours = refusal is permit.refusal and not refusal.shed
        response = self._try(through_app) if is_ours else None
        if response is None:
            return super()._refuse(permit, refusal, start_response, exc_info)
        self._leave(environ)
        for name, value in permit.headers():
            response.headers.setdefault(name, value)
        return response(environ, start_response)

    def _usual(self, refusal: Refused) -> Answer:
        return self._front.answer_from_view(request.environ, refusal, asgi=False)

    def _plain(self, answer: Answer) -> Response:
        return self._flask.response_class([answer.body], answer.status, answer.headers)

    def _handle(self, refusal: Refused) -> Response:
        response = self._plain(self._usual(refusal))
        # It is for the app's CORS layer to say, and Flask-CORS leaves alone an answer that has.
        del response.headers["Access-Control-Allow-Origin"]
        handler, error = self._find_handler(refusal, response.headers.get("Retry-After", type=int))
        if handler is not None:
            usual = response.headers
            response = self._flask.make_response(self._flask.ensure_sync(handler)(error))
            for name in _KEPT:
                if name in usual:
                    response.headers.setdefault(name, usual[name])
        return self._drained(response)

    def _find_handler(
        self, refusal: Refused, retry_after: int | None
    ) -> tuple[Callable[..., Any] | None, Exception]:
        """Not one for every ``Exception``: that would log the refusal, and make it a 500."""
        kind = TooManyRequests if refusal.status == 429 else ServiceUnavailable
        for scope in (*request.blueprints, None):
            handlers = self._flask.error_handler_spec.get(scope, {})
            for base in type(refusal).__mro__:
                if issubclass(base, Refused) and base in handlers.get(None, ()):
                    return handlers[None][base], refusal
            if kind in handlers.get(kind.code, ()):
                error = kind(retry_after=retry_after)
                error.__cause__ = refusal
                return handlers[kind.code][kind], error
        return None, refusal

    @staticmethod
    def _drained(response: Response) -> Response:
        if "stream" not in vars(request):  # nothing has begun to read the body
            is_empty = request.method == "HEAD" or response.content_length == 0
            if close := after_refusal(request.environ, is_empty=is_empty):
                response.call_on_close(close)
        return response
