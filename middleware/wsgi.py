"""The WSGI adapter. Admitted requests stay in compiled code; here are the slow paths."""

import sys
from collections.abc import Callable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication

from pyguard import waiting
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard._native.wsgi import Application
from pyguard.guard import Guard
from pyguard.middleware._drain import refusal_body
from pyguard.middleware._front import Front, Raw, excuse, note_error


class WSGIMiddleware(Application):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        self._front = Front(guard)
        self.guard = guard
        super().__init__(app, self._front.gate)
        if flask_app := _flask_app_of(app):
            self._catch_refusals(flask_app)

    def _catch_refusals(self, flask_app: Any) -> None:
        """Flask makes its 500 inside ``wsgi_app``, so a refusal in a view never gets this far."""
        if _note_flask_error not in flask_app.teardown_request_funcs[None]:
            flask_app.teardown_request_funcs[None].append(_note_flask_error)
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
        answer = self._front.answer(permit, refusal)
        start_response(answer.status_line, answer.headers, *([exc_info] if exc_info else []))
        return refusal_body(permit.request.raw, answer.body)

    def _watch_input(self, environ: Raw) -> None:
        if "wsgi.input" in environ:
            environ["wsgi.input"] = _WatchedInput(environ)

    def _watch_write(self, environ: Raw, write: Callable[..., Any]) -> Callable[..., Any]:
        return _watched(environ, write)


def _note_flask_error(error: BaseException | None) -> None:
    if error is not None:
        note_error(sys.modules["flask"].request.environ, error)


def _flask_app_of(app: object) -> Any:
    """The Flask app that is ``app``, owns it, or is wrapped in it by the likes of ProxyFix."""
    flask = sys.modules.get("flask")
    for _ in range(20 if flask else 0):
        app = getattr(app, "__self__", app)
        if flask and isinstance(app, flask.Flask):
            return app
        app = getattr(app, "app", None) or getattr(app, "application", None)
    return None


class _WatchedInput:
    """``wsgi.input``, for noticing a client that leaves or sends rubbish half-way through its body.

    Frameworks turn that into a 500, with which one client could open a breaker for all.
    """

    def __init__(self, environ: Raw) -> None:
        self._stream = environ["wsgi.input"]
        self._environ = environ

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _watched(self._environ, found) if name.startswith("read") else found

    def __iter__(self) -> Iterator[bytes]:
        return iter(_watched(self._environ, self._stream.readline), b"")


def _watched(environ: Raw, talk_to_client: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return talk_to_client(*args, **kwargs)
        except Exception:
            excuse(environ)
            raise

    return call
