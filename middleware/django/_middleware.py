"""``GuardMiddleware``."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, HttpResponse
from django.urls import get_resolver
from django.utils.module_loading import import_string

from pyguard._native.adapters.django import UNCHECKED, DjangoFastPath, admit_late, note_unchecked
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import Permit
from pyguard.middleware._frameworks.django_answers import process_exception, raw_of, refuse_in_view
from pyguard.middleware._frameworks.django_errors import hook_django
from pyguard.middleware.django import _decorators, _exemptions
from pyguard.middleware.django._routes import preflight_refusal, table_for
from pyguard.middleware.django._serving import DjangoAdapter
from pyguard.middleware.django._setting import get_guard


class GuardMiddleware(DjangoFastPath):
    """Guards a Django project, under WSGI or ASGI. It belongs at the top of the list.

    MIDDLEWARE.insert(0, "pyguard.middleware.django.GuardMiddleware")
    PYGUARD = Guard("shop", rules=[Rule("address", rate="100/minute")])
    """

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.guard = get_guard()
        self._adapter = DjangoAdapter(self.guard, get_response)
        self._exemptions = _exemptions.Exemptions()
        super().__init__(
            get_response,
            self._adapter,
            _exemptions.in_use,
            self._exemptions.may_apply,
            self._call,
            self._process_view,
        )
        self._has_views = False
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        if _is_handler_async(self._is_async):
            self.process_view = self._process_view_async  # type: ignore[method-assign]
            self._adapter.shares_task_with_server = _is_all_async(settings.MIDDLEWARE or [])
        hook_django()

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return process_exception(request, error)

    def _call(self, request: HttpRequest) -> Any:
        """Serve the first request, and any that is not a synchronous ``WSGIRequest``."""
        if not self._has_views:
            self._load_views()
        is_exempt = bool(_exemptions.in_use) and self._exemptions.may_apply(request)
        scope, path = getattr(request, "scope", None), request.path_info
        permit = self._adapter.admit(scope or request.META, bool(scope), path, is_exempt)
        if is_exempt:
            note_unchecked(permit)
        call = self._adapter.call_async if self._is_async else self._adapter.call
        return call(permit, request, self.get_response)

    def _load_views(self) -> None:
        """Import the views and register their limits. Django would import them after the gate."""
        routed = []
        with suppress(Exception):  # it will fail again then, and be reported
            _ = get_resolver().url_patterns
            routed = table_for().limits
        # Or the command would not list them, and a rule published for one would be on every path.
        for limit in (*_decorators.named_limits(), *routed):
            limit.view_rule_in(self.guard)
        self._has_views = True
        self._fast_class = None if self._is_async else WSGIRequest

    def _process_view(self, request: HttpRequest, view: object) -> HttpResponse | None:
        """``process_view``, for an ``OPTIONS`` request or in a project with exempt views."""
        permit = self._permit_for(request, view)
        if permit is not None and permit.waiting:
            self._adapter.wait(permit)
        return _refusal_before(request, permit)

    async def _process_view_async(
        self, request: HttpRequest, view: object, args: object, kwargs: object
    ) -> HttpResponse | None:
        if not _exemptions.in_use and request.method != "OPTIONS":
            return None
        permit = self._permit_for(request, view)
        if permit is not None and permit.waiting:
            await self._adapter.wait_async(permit)
        return _refusal_before(request, permit)

    def _permit_for(self, request: HttpRequest, view: object) -> Permit | None:
        """Pass an unchecked request through the gate if its view turns out not to be exempt."""
        self._exemptions.learn(request)
        raw = raw_of(request)
        if raw.pop(UNCHECKED, False) and not _exemptions.is_exempt(view, request.method):
            return admit_late(raw[CONTEXT_KEY])
        return None


def _refusal_before(request: HttpRequest, permit: Permit | None) -> HttpResponse | None:
    refusal = None if permit is None else permit.refusal
    if refusal is None and (context := raw_of(request).get(CONTEXT_KEY)):
        refusal = preflight_refusal(request, context)
    return refuse_in_view(request, refusal) if refusal else None


def _is_all_async(middleware: list[str]) -> bool:
    return all(getattr(import_string(path), "async_capable", False) for path in middleware)


def _is_handler_async(default: bool) -> bool:
    """Whether Django's handler is async. A mismatched ``process_view`` costs a thread hop.

    Middleware is told only its neighbour's kind, so this reads the frame of ``load_middleware``.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "load_middleware":
        frame = frame.f_back
    return default if frame is None else bool(frame.f_locals.get("is_async", default))
