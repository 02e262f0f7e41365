"""The HTTP answer to a refusal, the same under every adapter."""

import json
import math
import random
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from werkzeug.datastructures import Headers
from werkzeug.http import HTTP_STATUS_CODES

from pyguard._native.refusals import BreakerOpen, RateLimited, Refused
from pyguard._native.request import Request
from pyguard.config.keys import TOKEN
from pyguard.logs import Unusable, forgiving

HeaderList = list[tuple[str, str]]

_EXPOSED = (
    "Retry-After, RateLimit, RateLimit-Policy, "
    "X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"
)
_NO_CONTENT = (204, 304)
_random = random.SystemRandom()  # forked workers would share a seeded one


class Answer(NamedTuple):
    status: int
    headers: HeaderList
    body: bytes

    @property
    def status_line(self) -> str:
        return f"{self.status} {HTTP_STATUS_CODES.get(self.status, 'Refused')}"


def _retry_after(refusal: Refused) -> int | None:
    if refusal.retry_after is None or not math.isfinite(refusal.retry_after):
        return None
    seconds = max(1, math.ceil(refusal.retry_after))
    if refusal.status == 429:
        return seconds
    # Everyone is refused at once here, and must not come back at once.
    return seconds + _random.randint(0, min(max(seconds, 2), 60))


def _detail(refusal: Refused) -> str:
    """It names nothing: a client has no business knowing the service's dependencies."""
    if isinstance(refusal, RateLimited):
        if refusal.retry_after is None:
            return "This request is over a rate limit, and waiting will not help."
        return "This request is over a rate limit."
    if isinstance(refusal, BreakerOpen):
        return "The service is recovering from errors."
    return "The service is busy."


def _problem(refusal: Refused, retry_after: int | None) -> Answer:
    problem: dict[str, object] = {
        "type": "about:blank",
        "title": HTTP_STATUS_CODES.get(refusal.status),
        "status": refusal.status,
        "detail": _detail(refusal),
    }
    if retry_after is not None:
        problem["retry_after"] = retry_after
    headers = [("Content-Type", "application/problem+json")]
    return Answer(refusal.status, headers, json.dumps(problem).encode())


def _from_user(result: Any) -> Answer:
    try:
        status, headers, body = result
        code = int(status.split()[0] if isinstance(status, str) else status)
        pairs: Iterable[Any] = headers.items() if isinstance(headers, Mapping) else headers or ()
        checked = Headers([(_latin1(name), _latin1(value)) for name, value in pairs])
        content = body.encode() if isinstance(body, str) else bytes(memoryview(body or b""))
    except (TypeError, ValueError, IndexError):
        raise Unusable("must return (status, headers, body) or None") from None
    if not 200 <= code <= 599 or not all(
        re.fullmatch(TOKEN, name) and re.fullmatch(r"[\t -~\x80-\xff]*", value)
        for name, value in checked
    ):
        raise Unusable("returned a status or a header that HTTP does not allow")
    del checked["Content-Length"]
    if code not in _NO_CONTENT:
        checked.setdefault("Content-Type", "text/plain; charset=utf-8")
    return Answer(code, checked.to_wsgi_list(), content)


def _latin1(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


class Answers:
    def __init__(self, on_refusal: Callable[[Request, Refused], object] | None) -> None:
        def custom(request: Request, refusal: Refused) -> Answer | None:
            result = on_refusal(request, refusal) if on_refusal else None
            return None if result is None else _from_user(result)

        self._custom = forgiving(custom, "on_refusal", None, "the usual answer is sent")

    def to(self, request: Request, refusal: Refused, limits: Iterable[tuple[str, str]]) -> Answer:
        """``limits`` are the request's rate-limit headers. ``on_refusal``'s own headers win."""
        retry_after = _retry_after(refusal)
        status, headers, body = self._custom(request, refusal) or _problem(refusal, retry_after)
        usual = [*limits, ("Cache-Control", "no-store")]
        if retry_after is not None:
            usual.append(("Retry-After", str(retry_after)))
        if "Origin" in request.headers:
            # The app's own CORS layer never sees this answer. "*" shows it to no page that sent
            # cookies, so it gives nothing away.
            usual.append(("Access-Control-Allow-Origin", "*"))
            usual.append(("Access-Control-Expose-Headers", _EXPOSED))
        given = {name.lower() for name, _ in headers}
        headers += [(name, value) for name, value in usual if name.lower() not in given]
        if status in _NO_CONTENT:
            return Answer(status, headers, b"")
        headers.append(("Content-Length", str(len(body))))
        return Answer(status, headers, b"" if request.method == "HEAD" else body)
