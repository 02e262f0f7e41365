"""The Django middleware."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from http.cookies import CookieError
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.http import HttpRequest, HttpResponse, UnreadablePostError

from pyguard import waiting
from pyguard._native.permit import Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard
from pyguard.middleware._front import Front, Raw, excuse, note_error


def _configured_guard() -> Guard:
    given = getattr(settings, "PYGUARD", None)
    if isinstance(given, Guard):
        return given
    if isinstance(given, Mapping) and "name" in given:
        return Guard(**given)
    raise ConfigError('settings.PYGUARD must be a Guard, or a dict of its arguments with a "name"')


class GuardMiddleware:
    """Guards a Django project, under WSGI or ASGI. It belongs at the top of the list.

    MIDDLEWARE.insert(0, "pyguard.middleware.django.GuardMiddleware")
    PYGUARD = Guard("shop", rules=[Rule("address", rate="100/minute")])
    """

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self.guard = _configured_guard()
        self._front = Front(self.guard)
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        raw, asgi = _raw(request)
        permit = self._front.enter(raw, asgi=asgi, path=request.path_info)
        if self._is_async:
            return self._call_async(request, permit)
        if permit.waiting:
            waiting.wait(permit)
        if permit.refusal is not None:
            return _response(self._front.answer(permit, permit.refusal))
        with _Watch(permit) as watch:
            return watch.follow(self.get_response(request))

    async def _call_async(self, request: HttpRequest, permit: Permit) -> Any:
        if permit.waiting:
            await waiting.wait_async(permit)
        if permit.refusal is not None:
            return _response(self._front.answer(permit, permit.refusal))
        with _Watch(permit) as watch:
            return watch.follow(await self.get_response(request))

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        raw, asgi = _raw(request)
        if isinstance(error, Refused):
            return _response(self._front.answer_from_view(raw, error, asgi=asgi))
        if isinstance(error, UnreadablePostError):
            excuse(raw)
        note_error(raw, error)
        return None


def _raw(request: HttpRequest) -> tuple[Raw, bool]:
    scope = getattr(request, "scope", None)
    return (request.META, False) if scope is None else (scope, True)


def _response(answer: Answer) -> HttpResponse:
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
    return response


class _Watch:
    """Finishes a permit when the response ends, or when there will be none."""

    def __init__(self, permit: Permit) -> None:
        self._permit = permit
        self._status = 0

    def __enter__(self) -> "_Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._permit.finish(self._status, error, False)

    def follow(self, response: Any) -> Any:
        permit = self._permit
        self._status = response.status_code
        for name, value in permit.headers():
            response.headers.setdefault(name, value)
        if not permit.watches:
            return response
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
