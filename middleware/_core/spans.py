"""Gives each refused request one OpenTelemetry span with its rule and cause.

    The request has                           The facts go on
    a current server span                     that span
    another current span, such as a view's    a new child of it
    none, and has not reached the app         a new server span, in the caller's trace
    none, and the app has ended               a new internal span: it may have had a server span

Only a refusal comes here, and OpenTelemetry is imported only if the app has loaded it.
"""

import os
import sys
from typing import Any

from pyguard._native.base.refusals import Refused
from pyguard._native.http.request import Request
from pyguard._runtime.logs import catch_errors
from pyguard.middleware._core.errors import Raw, original
from pyguard.middleware._core.instrumentation import FLASK_SPAN, find_tracer, flask_hooks

_TRACED = "pyguard.traced"  # a key of the environ or scope
_UNKNOWN: Any = object()
# A client chooses its method, and a span's name must have few values.
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}


def _is_in_use() -> bool:
    """Not by the API alone, which FastAPI imports whether or not anything is traced."""
    return (
        "opentelemetry.sdk.trace" in sys.modules or "opentelemetry.instrumentation" in sys.modules
    )


def _is_turned_off() -> bool:
    names = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "")
    return "pyguard" in names.lower().replace(",", " ").split()


class Spans:
    """Traces the refusals of one adapter. ``app`` is what it wraps. No method raises."""

    def __init__(self, guard: str, app: object) -> None:
        self._guard, self._app = guard, app
        self._is_on = not _is_turned_off()
        self._their_tracer = _UNKNOWN
        self._ours: tuple[object, Any] = (None, None)  # the global provider, and a tracer of it
        self._attempt = catch_errors(
            lambda step, *args: step(*args), "tracing a refusal", None, "its span may be missing"
        )

    def record(self, request: Request, refusal: Refused, status: int, *, has_run: bool) -> None:
        """Trace a request's first refusal. ``has_run`` says that the app has had the request."""
        if _is_in_use() and self._is_on:
            self._attempt(self._record, request, refusal, status, has_run)

    def start_in_flask(self, app: object, environ: Raw) -> None:
        """Start the span of Flask's instrumentation, whose hook a refusal has come before.

        Call it in the request's context, whose teardown ends the span. Without the span, the
        instrumentation logs a warning, and gives ``None`` to the app's ``response_hook``.
        """
        if _is_in_use() and self._is_on and FLASK_SPAN not in environ:
            for hook in flask_hooks(app):
                self._attempt(hook)

    def end_in_flask(self, environ: Raw, status: int) -> None:
        """Give that span its status, if the instrumentation will not see the response in time."""
        if (span := environ.get(FLASK_SPAN)) is not None:
            self._attempt(_set_status, span, status)

    def _record(self, request: Request, refusal: Refused, status: int, has_run: bool) -> None:
        from opentelemetry import trace

        raw = original(request.raw)
        if _TRACED in raw:
            return
        raw[_TRACED] = True
        current, facts = trace.get_current_span(), self._facts(refusal)
        if _is_free_server_span(current) or (tracer := self._tracer()) is None:
            current.set_attributes(facts)
            return
        parent = current.get_span_context()
        is_inside = parent.is_valid and not parent.is_remote
        context = None if is_inside else _callers_context(request)
        if is_inside or has_run:
            tracer.start_span("pyguard refusal", context, attributes=facts).end()
            return
        # No path, query or address: each may be a client's key.
        method = request.method if request.method in _METHODS else "_OTHER"
        facts |= {"http.request.method": method, "http.method": method}
        name = "HTTP" if method == "_OTHER" else method
        span = tracer.start_span(name, context, trace.SpanKind.SERVER, facts)
        _set_status(span, status)
        span.end()

    def _facts(self, refusal: Refused) -> dict[str, str | float]:
        facts: dict[str, str | float] = {
            "pyguard.guard": self._guard,
            "pyguard.cause": refusal.cause,
        }
        if refusal.name is not None:
            facts["pyguard.rule"] = refusal.name
        if refusal.retry_after is not None:
            facts["pyguard.retry_after"] = float(refusal.retry_after)
        return facts

    def _tracer(self) -> Any:
        """The tracer of the app's instrumentation, else the global provider's, else None."""
        from opentelemetry import trace

        if self._their_tracer is _UNKNOWN:
            self._their_tracer = self._attempt(find_tracer, self._app)
        if self._their_tracer is not None:
            return self._their_tracer
        if (provider := trace.get_tracer_provider()) is not self._ours[0]:
            is_unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
            self._ours = provider, None if is_unset else provider.get_tracer("pyguard")
        return self._ours[1]


def _is_free_server_span(span: Any) -> bool:
    """Whether it is a request's span, with no refusal yet: an app may call itself in process."""
    from opentelemetry.trace import SpanKind

    is_server = span.is_recording() and getattr(span, "kind", None) is SpanKind.SERVER
    return bool(is_server) and "pyguard.cause" not in getattr(span, "attributes", ())


def _set_status(span: Any, status: int) -> None:
    """Under both names of the attribute: instrumentation uses either, by its settings."""
    from opentelemetry.trace import StatusCode

    span.set_attributes({"http.response.status_code": status, "http.status_code": status})
    if status >= 500:
        span.set_status(StatusCode.ERROR)


def _callers_context(request: Request) -> Any:
    from opentelemetry import propagate

    return propagate.extract(request.headers)
