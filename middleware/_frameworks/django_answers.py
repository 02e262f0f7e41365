"""Refusals as Django's responses."""

import logging
from collections.abc import Callable
from contextlib import suppress
from http.cookies import CookieError
from typing import Any

from django.http import HttpRequest, HttpResponse

from pyguard._native.adapters.django import set_missing_headers
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import ANSWERED
from pyguard.middleware._core.adapter import handle_error
from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.drain import after_refusal
from pyguard.middleware._core.errors import Raw, original
from pyguard.middleware._core.instrumentation import DJANGO_ERROR


class RefusalResponse(HttpResponse):
    """The answer to a refusal. ``on_close`` is called when the server has sent it."""

    on_close: tuple[Callable[[], object], ...] = ()
    # Private to Django. It saves creating a log record that the filter below would drop.
    _has_been_logged = True
    _close_stream: Callable[[], None] | None = None

    def close_in_place_of(self, stream: Any, request: HttpRequest) -> None:
        """Close the replaced stream and not this response: each close sends request_finished."""
        self.on_close += (request.close,)
        self._close_stream = stream.close

    def close(self) -> None:
        calls, self.on_close = self.on_close, ()
        try:
            for call in calls:
                call()
        finally:
            (self._close_stream or super().close)()


def raw_of(request: HttpRequest) -> Raw:
    return getattr(request, "scope", None) or request.META


def process_exception(request: HttpRequest, error: Exception) -> RefusalResponse | None:
    answer = handle_error(raw_of(request), error)
    if answer:  # or OpenTelemetry's middleware, if it is inside ours, would report a failure
        request.META.pop(DJANGO_ERROR, None)
    return answer and respond(request, answer)


def refuse_in_view(request: HttpRequest, refusal: Refused) -> RefusalResponse:
    raw = raw_of(request)
    context = raw[CONTEXT_KEY]
    asgi = context.request.scope is not None
    return respond(request, context.adapter.answer_from_view(raw, refusal, asgi=asgi))


def respond(request: HttpRequest, answer: Answer) -> RefusalResponse:
    response = RefusalResponse(answer.body, "", answer.status)  # with no type, Django works one out
    lines: dict[str, tuple[str, str]] = {}  # Django keeps one for each name, but for cookies
    for name, value in answer.headers:
        if (lower := name.lower()) not in lines:
            lines[lower] = name, value
        elif lower == "set-cookie":
            with suppress(CookieError):
                response.cookies.load(value)
        else:
            lines[lower] = name, f"{lines[lower][1]}, {value}"
    del response["Content-Type"]
    set_missing_headers(response.headers, [*lines.values()])
    if not hasattr(request, "scope") and (
        drain := after_refusal(request.META, is_empty=not answer.body)
    ):
        response.on_close = (drain,)
    return response


def headers_of(response: Any) -> HeaderList:
    cookies = (cookie.OutputString() for cookie in response.cookies.values())
    return [*response.items(), *(("Set-Cookie", cookie) for cookie in cookies)]


def _is_not_a_refusal(record: logging.LogRecord) -> bool:
    """Filter refusals out of Django's log, which has each 4xx and mails the admins each 5xx."""
    request = getattr(record, "request", None)
    if record.exc_info or not isinstance(request, HttpRequest):
        return True
    return ANSWERED not in original(raw_of(request))


logging.getLogger("django.request").addFilter(_is_not_a_refusal)
