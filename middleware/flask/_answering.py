"""Sends refusals through a Flask app's error handlers and ``after_request`` hooks."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn
from wsgiref.types import StartResponse

from flask import Flask, Response, got_request_exception, request
from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException

from pyguard._native.adapters.wsgi import WSGIFastPath
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import Permit
from pyguard.guard import Guard, parts_of
from pyguard.middleware._core.answers import Answer, failure_logger
from pyguard.middleware._core.drain import after_refusal
from pyguard.middleware._core.wsgi_adapter import WSGIAdapter
from pyguard.middleware._frameworks.django_errors import hook_django
from pyguard.middleware._frameworks.flask_errors import (
    Handler,
    catch_refusals,
    make_response,
    own_handlers,
)
from pyguard.middleware.flask._observers import Observers, http_error_for

_REFUSED_EARLY = "pyguard.refused"  # an attribute of Flask's request
_TAKES_CONTEXT = "ctx" in inspect.signature(Flask.finalize_request).parameters  # from Flask 3.2
_request = request._get_current_object  # type: ignore[attr-defined]


def raise_early(refusal: Refused) -> NoReturn:
    """Refuse the current request before any hook of the app has run."""
    vars(request)[_REFUSED_EARLY] = refusal
    raise refusal


class FlaskMiddleware(WSGIFastPath):
    """Guards ``inner``, which is a Flask app's ``wsgi_app`` or a middleware around that."""

    def __init__(self, inner: Any, guard: Guard, flask_app: Flask) -> None:
        self.guard = guard
        self.adapter = _FlaskAdapter(guard, inner, flask_app)
        super().__init__(inner, self.adapter)
        hook_django(inner)


class _FlaskAdapter(WSGIAdapter):
    def __init__(self, guard: Guard, inner: Any, flask_app: Flask) -> None:
        super().__init__(guard, inner)
        self._flask = flask_app
        self._observers = Observers(flask_app)
        self._has_on_refusal = parts_of(guard).settings.on_refusal is not None  # it may use Flask
        self._report = failure_logger("an error handler or hook")
        catch_refusals(flask_app, self._handle, replace=True)
        with suppress(RuntimeError):  # Flask 2.2 has signals only with blinker
            got_request_exception.connect(self._keep_refusal, flask_app)

    def _keep_refusal(self, app: Flask, exception: BaseException, **_: object) -> None:
        """Keep the refusal if a hook fails: it may rely on a ``before_request`` that never ran."""
        if (refusal := vars(request).get(_REFUSED_EARLY)) is not None:
            if exception is not refusal:
                self._report(exception)
            raise refusal from None

    def send_refusal(self, permit: Permit, start_response: StartResponse) -> Iterable[bytes]:
        environ: Any = permit.request.raw
        if (refusal := permit.refusal) is None or refusal.shed:
            return super().send_refusal(permit, start_response)
        if not (self._has_on_refusal or self._observers.would_see(refusal)):
            answer = self.refuse(permit, refusal)
            if "HTTP_ORIGIN" in environ:
                answer = _leave_cors_to_app(answer)
            return self.send(permit, answer, start_response, None)
        try:
            response = self._through_app(environ, refusal)
        except Exception as error:
            self._report(error)
        else:
            environ.pop(CONTEXT_KEY, None)
            given = {name.lower() for name, _ in response.headers}  # setdefault is slow
            for name, value in permit.headers():
                if name.lower() not in given:
                    response.headers.add(name, value)
            return response(environ, start_response)
        return super().send_refusal(permit, start_response)

    def _through_app(self, environ: Any, refusal: Refused) -> Response:
        """Run only the end of a Flask request: the error handler and ``after_request`` hooks."""
        context = self._flask.request_context(environ)
        finalize: Any = self._flask.finalize_request
        status = refusal.status
        try:
            context.push()  # not ``with``, which leaves it pushed if the session cannot be opened
            answer = self._handle(refusal)
            response: Response = finalize(context, answer) if _TAKES_CONTEXT else finalize(answer)
            status = response.status_code
            return response
        finally:
            self.spans.end_in_flask(environ, status)
            context.pop()

    def _handle(self, refusal: Refused) -> Response:
        current = _request()
        environ = current.environ
        self.spans.start_in_flask(self._flask, environ)
        answer = _leave_cors_to_app(self.answer_from_view(environ, refusal, asgi=False))
        response = make_response(self._flask, answer, self._find_handler(refusal, answer))
        is_empty = current.method == "HEAD" or response.content_length == 0
        if close := after_refusal(environ, is_empty=is_empty):
            response.call_on_close(close)
        return response

    def _find_handler(self, refusal: Refused, answer: Answer) -> tuple[Handler, Exception] | None:
        """The app's handler, and the error to give it. One for ``Exception`` would make a 500."""
        if not self._observers.has_handler_for(refusal):
            return None
        app, scopes = self._flask, (*request.blueprints, None)
        kind = http_error_for(refusal.status)
        for scope in scopes:
            for handler in own_handlers(app, scope, type(refusal), None):
                return handler, refusal
            for handler in own_handlers(app, scope, kind, kind.code):
                return handler, _as_http_error(kind, refusal, answer)
        # on_refusal is about refusals alone, and so comes before a handler of all HTTP errors.
        for scope in scopes if answer.is_default else ():
            for handler in own_handlers(app, scope, kind, None):
                return handler, _as_http_error(kind, refusal, answer)
        return None


def _leave_cors_to_app(answer: Answer) -> Answer:
    """The app's CORS policy decides, and Flask-CORS skips a response that has this header."""
    headers = [it for it in answer.headers if it[0].lower() != "access-control-allow-origin"]
    return Answer(answer.status, headers, answer.body, answer.is_default)


def _as_http_error(kind: type[HTTPException], refusal: Refused, answer: Answer) -> HTTPException:
    error = kind()
    retry_after = Headers(answer.headers).get("Retry-After", type=int)
    error.retry_after = retry_after  # type: ignore[attr-defined]
    error.__cause__ = refusal
    return error
