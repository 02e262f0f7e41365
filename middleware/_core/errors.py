"""Classifies an error as the route's failure, the client's mistake, or a refusal."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import lru_cache, partial
from typing import Any

from pyguard._native.base.refusals import Refused, find_refusal
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import EXCUSED, RAISED

Raw = MutableMapping[str, Any]  # an environ or a scope

# The errors that frameworks turn into responses, by package and class name so that none is
# imported. The value is the status, or the attribute that holds it. An HTTP client's errors are not
# listed: an upstream's 404 that escapes a view is a 500.
_STATUSES: dict[tuple[str, str], int | str] = {
    ("bottle", "HTTPResponse"): "status_code",
    ("django", "BadRequest"): 400,
    ("django", "Http404"): 404,
    ("django", "MultiPartParserError"): 400,
    ("django", "PermissionDenied"): 403,
    ("django", "SuspiciousOperation"): 400,
    ("django", "UnreadablePostError"): 400,
    ("falcon", "HTTPError"): "status_code",
    ("fastapi", "RequestValidationError"): 422,
    ("litestar", "HTTPException"): "status_code",
    ("rest_framework", "APIException"): "status_code",
    ("starlette", "HTTPException"): "status_code",
    ("webob", "WSGIHTTPException"): "code",
    ("werkzeug", "HTTPException"): "code",
}


@lru_cache(256)
def _entry_for(error_class: type) -> int | str | None:
    for kind in error_class.__mro__:
        if found := _STATUSES.get((str(kind.__module__).partition(".")[0], kind.__name__)):
            return found
    return None


def _status_of(error: BaseException) -> int | None:
    """The status of a framework's HTTP error, or 500 if it has none. None for other errors."""
    kind: type = type(error)
    if (found := _entry_for(kind)) is None:
        return None
    status = getattr(error, found, None) if isinstance(found, str) else found
    return status if isinstance(status, int) else 500


def is_client_error(error: BaseException) -> bool:
    """Whether the framework will answer this error with a status below 500."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_client_error, error.exceptions))
    return (_status_of(error) or 500) < 500


def refusal_in(error: BaseException) -> Refused | None:
    """The refusal that an error is or wraps. An HTTP error has none: it is the app's response."""
    return find_refusal(error) if _status_of(error) is None else None


def original(raw: Raw) -> Raw:
    """The environ or scope that the adapter saw. ``raw`` may be a router's copy of it."""
    context = raw.get(CONTEXT_KEY)
    return raw if context is None else context.request.raw


def excuse(raw: Raw) -> None:
    """Keep this request from counting as a failure for the route's breaker."""
    original(raw)[EXCUSED] = True


def note_error(raw: Raw, error: BaseException | None) -> Refused | None:
    """Record the error behind a 500 for the adapter. Returns the refusal in it, if any."""
    if not isinstance(error, Exception):
        return None
    if is_client_error(error):
        excuse(raw)
        return None
    original(raw)[RAISED] = error
    return refusal_in(error)


def watch_input(environ: Raw) -> None:
    if "wsgi.input" in environ:
        environ["wsgi.input"] = _WatchedInput(environ)


class _WatchedInput:
    """Wraps ``wsgi.input``, to notice a client that disconnects or sends a malformed body.

    Frameworks turn that into a 500, with which one client could open a breaker for all.
    """

    def __init__(self, environ: Raw) -> None:
        self._stream = environ["wsgi.input"]
        self._environ = environ

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return partial(self._read, found) if name.startswith("read") else found

    def __iter__(self) -> Iterator[bytes]:
        return iter(partial(self._read, self._stream.readline), b"")

    def _read(self, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(*args, **kwargs)
        except BaseException:  # a time-out too: the client was slow
            excuse(self._environ)
            raise
