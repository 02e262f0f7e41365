"""The Django adapter's slow paths: waiting, refusals, streams and async requests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpRequest, HttpResponseBase

from pyguard._native.adapters.django import finish_response, hides_no_refusal
from pyguard._native.adapters.refusal_log import open_refusal_log
from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY, RequestContext
from pyguard._native.gate.permit import VIEW_PERMITS, Permit
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.errors import refusal_in
from pyguard.middleware._core.view_limits import View
from pyguard.middleware._frameworks.django_answers import headers_of, raw_of, respond
from pyguard.middleware.django._setting import get_guard
from pyguard.middleware.django._streams import AsyncChunks, Chunks, FileChunks

Errors = list[BaseException] | None  # the refusals that were made while the view ran

_finishing: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class DjangoAdapter(Adapter):
    # Whether the middleware runs in the task that sends the response. Sync middleware separates the
    # two, and a task that outlived it could not query the database.
    shares_task_with_server = False

    def call(self, permit: Permit, request: HttpRequest, get_response: View) -> Any:
        """Take a request from its permit to its response: wait, then refuse it or run it."""
        try:
            if permit.waiting:
                self.wait(permit)
            if permit.refusal:
                return respond(request, self.refuse(permit, permit.refusal))
            with open_refusal_log(False) as log:
                return self.review(permit, request, get_response(request), log.errors)
        except BaseException as error:
            if (answer := self.answer_error(permit, request, error)) is not None:
                return answer
            raise
        finally:
            permit.request.raw.pop(CONTEXT_KEY, None)

    async def call_async(self, permit: Permit, request: HttpRequest, get_response: View) -> Any:
        try:
            if permit.waiting:
                await self.wait_async(permit)
            if permit.refusal:
                return respond(request, self.refuse(permit, permit.refusal))
            with open_refusal_log(False) as log:
                response = await get_response(request)
                if hides_no_refusal(response):
                    return finish_response(permit, response)
                return await self._review_async(permit, request, response, log.errors)
        except BaseException as error:
            if not isinstance(error, Exception):
                _finish_after_view(permit, error)
            elif (answer := self.answer_error(permit, request, error)) is not None:
                return answer
            raise
        finally:
            permit.request.raw.pop(CONTEXT_KEY, None)

    def answer_error(self, permit: Permit, request: HttpRequest, error: BaseException) -> Any:
        """Finish a request whose error Django let through. Returns a refusal's answer, or None."""
        refusal = self.fail(permit, error)
        return None if refusal is None else respond(request, self.refuse(permit, refusal))

    def review(self, permit: Permit, request: HttpRequest, response: Any, errors: Errors) -> Any:
        """Return the response with rate-limit headers, or the answer to the refusal it hides."""
        if not isinstance(response, HttpResponseBase):  # data, which Ninja has yet to render
            permit.finish(200, None, True)
            return response
        if not response.streaming:
            if response.status_code != 500:
                return finish_response(permit, response)
            refusal = self.refusal_behind(permit, 500, errors, framework="django")
            return self._or_refusal(permit, request, response, refusal)
        error = None
        content = _wrap_content(self, permit, response)
        if type(content) is Chunks and hasattr(request, "scope"):
            error = content.begin_in_own_context()
        elif type(content) is Chunks:
            # A test may subscribe to events, and only then cause the first.
            if _is_from_wsgi_server(request) or not _is_event_stream(response):
                error = content.begin()
        elif isinstance(content, AsyncChunks) and _is_from_wsgi_server(request):
            error = async_to_sync(content.read_all)()
        return self._or_refusal(permit, request, response, refusal_in(error) if error else None)

    async def _review_async(
        self, permit: Permit, request: HttpRequest, response: Any, errors: Errors
    ) -> Any:
        if not getattr(response, "streaming", False):
            return self.review(permit, request, response, errors)
        error = None
        content = _wrap_content(self, permit, response)
        try:
            if type(content) is Chunks:
                error = await sync_to_async(content.begin_in_own_context)()
            elif isinstance(content, AsyncChunks) and _is_from_wsgi_server(request):
                error = await content.read_all()
            elif isinstance(content, AsyncChunks) and self.shares_task_with_server:
                error = await content.begin()
        except asyncio.CancelledError:  # the client has left, and Django will not see the response
            permit.abandoned()
            await sync_to_async(response.close)()
            raise
        return self._or_refusal(permit, request, response, refusal_in(error) if error else None)

    def _or_refusal(
        self, permit: Permit, request: HttpRequest, response: Any, refusal: Refused | None
    ) -> Any:
        if refusal is None:
            return finish_response(permit, response)
        replacement = respond(request, self.replace(permit, refusal, headers_of(response)))
        if response.streaming:
            replacement.close_in_place_of(response, request)
        return replacement


def _wrap_content(adapter: Adapter, permit: Permit, response: Any) -> Chunks | AsyncChunks:
    file = getattr(response, "file_to_stream", None)
    kind = FileChunks if file is not None else AsyncChunks if response.is_async else Chunks
    content = kind(adapter, permit, response.status_code, response.streaming_content)
    response.streaming_content = content
    if file is not None:
        response.file_to_stream = file  # new content has turned sendfile off
    if file is not None or _is_event_stream(response):
        permit.answered(response.status_code)
    if file is not None:
        permit.end_deadline()  # this thread may serve others while the file is sent
    return content


def _is_event_stream(response: Any) -> bool:
    return bool(response.get("Content-Type", "").startswith("text/event-stream"))


def _is_from_wsgi_server(request: HttpRequest) -> bool:
    """Whether a real server sent the request. A test may never read a stream to its end."""
    stream = request.META.get("wsgi.input")
    return stream is not None and not type(stream).__module__.startswith("django.test")


def _finish_after_view(permit: Permit, error: BaseException) -> None:
    """Finish a cancelled request after its sync view, which runs on and still needs its slot.

    A request has one thread, so whatever is sent there next runs when the view has returned.
    """
    holds = permit.needs_finish or permit.has_deadline or VIEW_PERMITS in permit.request.raw
    if permit.waiting or not holds or not isinstance(error, asyncio.CancelledError):
        return permit.finish(0, error, False)
    permit.abandoned()

    async def finish() -> None:
        try:
            with suppress(RuntimeError):  # the thread has ended
                await sync_to_async(lambda: None)()
        finally:
            permit.finish(0, error, False)

    _finishing.add(task := asyncio.create_task(finish()))
    return task.add_done_callback(_finishing.discard)


def admit_without_middleware(request: HttpRequest) -> tuple[DjangoAdapter, Permit]:
    """Admit a request that reached its view without middleware, as from a RequestFactory."""
    adapter = DjangoAdapter(get_guard())
    return adapter, adapter.admit(raw_of(request), hasattr(request, "scope"), is_exempt=True)


@contextmanager
def context_of_stream(request: HttpRequest) -> Iterator[RequestContext]:
    """The request context, or a new one if the stream begins after the adapter has returned."""
    raw = raw_of(request)
    if CONTEXT_KEY in raw:
        yield raw[CONTEXT_KEY]
        return
    adapter, permit = admit_without_middleware(request)
    try:
        yield raw[CONTEXT_KEY]
    except BaseException as error:
        adapter.fail(permit, error)
        raise
    finally:
        permit.finish(200, None, True)
        raw.pop(CONTEXT_KEY, None)
