"""Builds the answer to a refusal: its HTTP status, headers and body, under every adapter."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from werkzeug.datastructures import Headers
from werkzeug.http import HTTP_STATUS_CODES

from pyguard._native.adapters.asgi import has_origin
from pyguard._native.base.refusals import Blocked, BreakerOpen, RateLimited, Refused
from pyguard._native.http.request import Request
from pyguard._runtime.logs import BadResult, catch_errors
from pyguard.config.keys import TOKEN

HeaderList = list[tuple[str, str]]

_EXPOSED = (
    "Retry-After, RateLimit, RateLimit-Policy, "
    "X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"
)
_SENDS_DEFAULT = "the default answer is sent"
_NO_CONTENT = (204, 304)
_STATUS_LINES = {status: f"{status} {phrase}" for status, phrase in HTTP_STATUS_CODES.items()}
# The app's CORS middleware never sees a refusal. "*" is safe: browsers do not accept it for a
# request with cookies.
_CORS = (("Access-Control-Allow-Origin", "*"), ("Access-Control-Expose-Headers", _EXPOSED))
_ESSENTIAL = {"cache-control", *_EXPOSED.lower().split(", "), *(name.lower() for name, _ in _CORS)}
_REPEATABLE = {"access-control-expose-headers", "ratelimit", "ratelimit-policy", "set-cookie"}
_DESCRIBES_THE_500 = re.compile(
    "(?i)content-(?!security).*|cache-control|etag|expires|last-modified|retry-after"
    "|transfer-encoding"
)


class Answer(NamedTuple):
    """The HTTP response to a refusal, in a form that belongs to no framework."""

    status: int
    headers: HeaderList
    body: bytes
    is_default: bool = False  # False if on_refusal built it

    @property
    def status_line(self) -> str:
        return _STATUS_LINES.get(self.status) or f"{self.status} Refused"

    def essential_headers(self, given: Iterable[tuple[str, str]]) -> HeaderList:
        """The headers that a refusal must have, and that are missing from those ``given``."""
        missing = _ESSENTIAL - {name.lower() for name, _ in given}
        return [header for header in self.headers if header[0].lower() in missing]

    def in_place_of(self, replaced: HeaderList) -> "Answer":
        """This answer, plus the cookies, CORS headers and the like of the 500 it replaces."""
        kept = [header for header in replaced if not _DESCRIBES_THE_500.fullmatch(header[0])]
        taken = {name.lower() for name, _ in kept} - _REPEATABLE
        ours = [header for header in self.headers if header[0].lower() not in taken]
        return self._replace(headers=ours + kept)


def _retry_after(refusal: Refused) -> int | None:
    exact = refusal.retry_after
    if exact is None or not math.isfinite(exact):
        return None
    seconds = math.ceil(exact) if exact > 1 else 1
    if refusal.status == 429:
        return seconds
    # Add jitter, or all clients refused together would return together. Forked workers may share
    # the state of the random module, so it is not used.
    spread = 2 if seconds < 2 else 60 if seconds > 60 else seconds
    return seconds + os.urandom(1)[0] % (spread + 1)


def _detail(kind: type, status: int, retry_after: int | None) -> str:
    """The message for the client. It names no rule or breaker: those reveal dependencies."""
    if issubclass(kind, RateLimited):
        if retry_after is None:
            return "This request is over a rate limit, and waiting will not help."
        return "This request is over a rate limit."
    if issubclass(kind, Blocked):
        return "Requests from this address are blocked."
    if issubclass(kind, BreakerOpen):
        return "The service is recovering from errors."
    return (
        "This client has too many requests in flight." if status == 429 else "The service is busy."
    )


def _default_headers(retry_after: int | None) -> HeaderList:
    headers = [("Cache-Control", "no-store")]
    return headers if retry_after is None else [*headers, ("Retry-After", str(retry_after))]


@lru_cache(1024)
def _problem(kind: type, status: int, retry_after: int | None) -> tuple[HeaderList, bytes]:
    """The default headers and body. Cached: an overloaded service repeats a few answers."""
    problem: dict[str, object] = {
        "type": "about:blank",
        "title": HTTP_STATUS_CODES.get(status),
        "status": status,
        "detail": _detail(kind, status, retry_after),
    }
    if retry_after is not None:
        problem["retry_after"] = retry_after
    body = json.dumps(problem).encode()
    content = [("Content-Type", "application/problem+json"), ("Content-Length", str(len(body)))]
    return content + _default_headers(retry_after), body


def _from_user(result: Any) -> Answer | None:
    if result is None:
        return None
    try:
        status, headers, body = result
        code = int(status.split()[0] if isinstance(status, str) else status)
        pairs: Iterable[Any] = headers.items() if isinstance(headers, Mapping) else headers or ()
        checked = Headers([(_latin1(name), _latin1(value)) for name, value in pairs])
        content = body.encode() if isinstance(body, str) else bytes(memoryview(body or b""))
    except (TypeError, ValueError, IndexError):
        raise BadResult("must return (status, headers, body) or None") from None
    if not 200 <= code <= 599 or not all(
        re.fullmatch(TOKEN, name) and re.fullmatch(r"[\t -~\x80-\xff]*", value)
        for name, value in checked
    ):
        raise BadResult("returned a status or a header that HTTP does not allow")
    del checked["Content-Length"]
    if code in _NO_CONTENT:
        return Answer(code, checked.to_wsgi_list(), b"")
    checked.setdefault("Content-Type", "text/plain; charset=utf-8")
    checked["Content-Length"] = str(len(content))
    return Answer(code, checked.to_wsgi_list(), content)


def _latin1(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


def failure_logger(what: str) -> Callable[[BaseException], None]:
    """A function that logs, once a minute, an error of the app's code in answering a refusal."""

    def reraise(error: BaseException) -> None:
        raise error

    return catch_errors(reraise, f"{what} of the app, given a refusal,", None, _SENDS_DEFAULT)


class Answers:
    """Builds a guard's answers, through its ``on_refusal`` if it has one."""

    def __init__(self, on_refusal: Callable[[Request, Refused], object] | None) -> None:
        self._custom = on_refusal and catch_errors(
            lambda *args: _from_user(on_refusal(*args)), "on_refusal", None, _SENDS_DEFAULT
        )

    def to(self, request: Request, refusal: Refused, limits: Iterable[tuple[str, str]]) -> Answer:
        """Build an answer with these rate-limit headers. Headers from ``on_refusal`` win."""
        retry_after = _retry_after(refusal)
        headers = [*limits]
        environ = request.environ
        if has_origin(request) if environ is None else "HTTP_ORIGIN" in environ:
            headers += _CORS
        if environ is not None and "uwsgi.version" in environ and has_body(environ):
            # The connection ends after this answer, and uWSGI would not say so.
            headers.append(("Connection", "close"))
        if self._custom and (custom := self._custom(request, refusal)):
            status, _, body, is_default = custom
            given = {name.lower() for name, _ in custom.headers}
            ours = headers + _default_headers(retry_after)
            headers = custom.headers + [it for it in ours if it[0].lower() not in given]
        else:
            kind: type = type(refusal)
            status, is_default = refusal.status, True
            defaults, body = _problem(kind, status, retry_after)
            headers += defaults
        body = b"" if request.method == "HEAD" else body
        # Answer(...) would run a Python function to do the same.
        return tuple.__new__(Answer, (status, headers, body, is_default))


def has_body(environ: Mapping[str, Any]) -> bool:
    length = environ.get("CONTENT_LENGTH")
    return (bool(length) and length != "0") or "HTTP_TRANSFER_ENCODING" in environ
