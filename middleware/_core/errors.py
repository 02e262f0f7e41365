"""Whose fault an error is: the route's, the client's, or nobody's because it is a refusal."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from pyguard._native.permit import EXCUSED, RAISED
from pyguard._native.refusals import Refused, find_refusal

Raw = MutableMapping[str, Any]  # an environ or a scope

# Classes by package and name, so that no framework is imported. Django answers these with a 4xx.
_CLIENT_ERRORS = {
    ("django", "BadRequest"),
    ("django", "Http404"),
    ("django", "MultiPartParserError"),
    ("django", "PermissionDenied"),
    ("django", "SuspiciousOperation"),
    ("django", "UnreadablePostError"),
    ("fastapi", "RequestValidationError"),
    ("starlette", "ClientDisconnect"),
}
# These carry the status of their answer, in this attribute. An HTTP client's errors have a status
# too, but an upstream's 404 that escapes a view is a 500.
_STATUS_ATTRIBUTES = {
    ("bottle", "HTTPResponse"): "status_code",
    ("falcon", "HTTPError"): "status_code",
    ("litestar", "HTTPException"): "status_code",
    ("rest_framework", "APIException"): "status_code",
    ("starlette", "HTTPException"): "status_code",
    ("webob", "WSGIHTTPException"): "code",
    ("werkzeug", "HTTPException"): "code",
}


def is_client_error(error: BaseException) -> bool:
    """Whether a layer further out will answer this error with a status below 500."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_client_error, error.exceptions))
    for kind in type(error).__mro__:
        name = (str(kind.__module__).partition(".")[0], kind.__name__)
        if name in _CLIENT_ERRORS:
            return True
        if name in _STATUS_ATTRIBUTES:
            status = getattr(error, _STATUS_ATTRIBUTES[name], None)
            return isinstance(status, int) and status < 500
    return False


def excuse(raw: Raw) -> None:
    """Tell the route's breaker that however this request ends, the route is not to blame."""
    raw[EXCUSED] = True


def note_error(raw: Raw, error: BaseException | None) -> Refused | None:
    """Tell the route's breaker of an error that the app raised. Returns the refusal behind it."""
    if not isinstance(error, Exception):
        return None
    if is_client_error(error):  # even if the app made it of a refusal
        excuse(raw)
        return None
    if (refusal := find_refusal(error)) is None:
        raw[RAISED] = error
    return refusal


def watch_input(environ: Raw) -> None:
    if "wsgi.input" in environ:
        environ["wsgi.input"] = _WatchedInput(environ)


class _WatchedInput:
    """``wsgi.input``, for noticing a client that leaves or sends rubbish half-way through its body.

    Frameworks turn that into a 500, with which one client could open a breaker for all.
    """

    def __init__(self, environ: Raw) -> None:
        self._stream = environ["wsgi.input"]
        self._environ = environ

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return watched(self._environ, found) if name.startswith("read") else found

    def __iter__(self) -> Iterator[bytes]:
        return iter(watched(self._environ, self._stream.readline), b"")


def watched(environ: Raw, talk_to_client: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return talk_to_client(*args, **kwargs)
        except Exception:
            excuse(environ)
            raise

    return call
