"""``GuardMiddleware``."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, HttpResponse
from django.urls import get_resolver

from pyguard import waiting
from pyguard._native.gate import VISIT
from pyguard._native.layer import Layer, add_limits
from pyguard._native.permit import VIEW_PERMITS, Permit
from pyguard.config.published import VIEW
from pyguard.middleware._front import Front
from pyguard.middleware.django import answering, views
from pyguard.middleware.django.setting import get_guard

_finishing: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class GuardMiddleware(Layer):
    """Guards a Django project, under WSGI or ASGI. It belongs at the top of the list.

    MIDDLEWARE.insert(0, "pyguard.middleware.django.GuardMiddleware")
    PYGUARD = Guard("shop", rules=[Rule("address", rate="100/minute")])
    """

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.guard = get_guard()
        self._front = Front(self.guard)
        super().__init__(get_response, self._front.gate, self._front, views.exemption_test)
        self._has_met_views = False
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def _call(self, request: HttpRequest) -> Any:
        """The first request, and any that is not a plain WSGI one."""
        if not self._has_met_views:
            self._meet_views()
        is_exempt = bool(views.exemption_test) and views.is_exempt(request)
        scope, path = getattr(request, "scope", None), request.path_info
        permit = self._front.enter(scope or request.META, scope is not None, path, None, is_exempt)
        if self._is_async:
            return serve_async(self._front, permit, self.get_response, request)
        return self._serve(permit, request)

    def _serve(self, permit: Permit, request: HttpRequest) -> Any:
        return serve(self._front, permit, self.get_response, request)

    def _watch(self, permit: Permit, response: Any) -> Any:
        return answering.Watch(permit).follow(response)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return answering.process_exception(request, error)

    def _meet_views(self) -> None:
        """Django imports them only when it first routes a request, which is after the gate."""
        with suppress(Exception):  # it will fail again then, and be reported
            _ = get_resolver().url_patterns
        for limit in list(views.limits):
            if not limit.name.startswith(VIEW):  # or a published rule would be on every path
                limit.seat_in(self.guard)
        self._has_met_views = True
        self._plain_kind = None if self._is_async else WSGIRequest


def serve(front: Front, permit: Permit, get_response: Callable[[Any], Any], request: Any) -> Any:
    try:
        if permit.waiting:
            waiting.wait(permit)
        if permit.refusal is not None:
            return answering.respond(request, front.answer(permit, permit.refusal))
        return _follow(permit, get_response(request))
    except BaseException as error:
        permit.finish(0, error, False)
        raise
    finally:
        permit.request.raw.pop(VISIT, None)


async def serve_async(
    front: Front, permit: Permit, get_response: Callable[[Any], Any], request: Any
) -> Any:
    try:
        if permit.waiting:
            await waiting.wait_async(permit)
        if permit.refusal is not None:
            return answering.respond(request, front.answer(permit, permit.refusal))
        return _follow(permit, await get_response(request))
    except asyncio.CancelledError:
        _finish_after_view(permit)
        raise
    except BaseException as error:
        permit.finish(0, error, False)
        raise
    finally:
        permit.request.raw.pop(VISIT, None)


def _finish_after_view(permit: Permit) -> None:
    """Django cancels a request whose client has left, but a sync view runs on, and needs its slot.

    A request has one thread, so whatever is sent there next runs when the view has returned.
    """
    if permit.waiting or not (permit.watches or VIEW_PERMITS in permit.request.raw):
        return permit.finish(0, None, False)

    async def finish() -> None:
        try:
            with suppress(RuntimeError):  # the thread has ended
                await sync_to_async(lambda: None)()
        finally:
            permit.finish(0, None, False)

    _finishing.add(task := asyncio.create_task(finish()))
    return task.add_done_callback(_finishing.discard)


def _follow(permit: Permit, response: Any) -> Any:
    add_limits(permit, response)
    return answering.Watch(permit).follow(response) if permit.watches else response
