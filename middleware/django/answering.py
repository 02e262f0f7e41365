"""Refusals as Django's responses, and the end of a response that was served."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from http.cookies import CookieError
from typing import Any

from django.http import HttpRequest, HttpResponse, UnreadablePostError

from pyguard._native.gate import VISIT
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer
from pyguard.middleware._drain import after_refusal
from pyguard.middleware._front import Raw, excuse, note_error


def raw_of(request: HttpRequest) -> Raw:
    return getattr(request, "scope", None) or request.META


def process_exception(request: HttpRequest, error: Exception) -> HttpResponse | None:
    visit = raw_of(request).get(VISIT)
    if visit is None:
        return None
    if isinstance(error, Refused):
        return refuse_in_view(request, error)
    if isinstance(error, UnreadablePostError):
        excuse(visit.request.raw)
    note_error(visit.request.raw, error)
    return None


def refuse_in_view(request: HttpRequest, refusal: Refused) -> HttpResponse:
    visit = raw_of(request)[VISIT]
    asgi = visit.request.scope is not None
    return respond(request, visit.front.answer_from_view(visit.request.raw, refusal, asgi=asgi))


def respond(request: HttpRequest, answer: Answer) -> HttpResponse:
    response = HttpResponse(answer.body, status=answer.status)
    del response["Content-Type"]
    for name, value in answer.headers:  # Django keeps one line for each name, but for cookies
        if name.lower() == "set-cookie" and name in response:
            with suppress(CookieError):
                response.cookies.load(value)
        else:
            response[name] = f"{response[name]}, {value}" if name in response else value
    # Django logs each 4xx and 5xx, and mails the admins about the latter: a flood under overload.
    response._has_been_logged = True  # type: ignore[attr-defined]
    is_unread = not hasattr(request, "scope") and not getattr(request, "_read_started", False)
    if is_unread and (close := after_refusal(request.META, is_empty=not answer.body)):
        response._resource_closers.append(close)  # type: ignore[attr-defined]
    return response


class Watch:
    """Finishes a permit when the response ends, or when there will be none."""

    def __init__(self, permit: Permit) -> None:
        self._permit = permit
        self._status = 0

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._permit.finish(self._status, error, False)

    def follow(self, response: Any) -> Any:
        permit = self._permit
        self._status = response.status_code
        if not response.streaming:
            permit.finish(self._status, None, True)
            return response
        # Replacing a file's content would turn sendfile off.
        is_file = getattr(response, "file_to_stream", None) is not None
        if not is_file:
            chunks = self._async_chunks if response.is_async else self._chunks
            response.streaming_content = chunks(response.streaming_content)
        close_response = response.close

        def close() -> None:
            permit.finish(self._status, None, is_file)
            close_response()

        response.close = close
        return response

    def _chunks(self, content: Iterator[bytes]) -> Iterator[bytes]:
        with self:
            yield from content
        self._permit.finish(self._status, None, True)

    async def _async_chunks(self, content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        with self:
            async for chunk in content:
                yield chunk
        self._permit.finish(self._status, None, True)
