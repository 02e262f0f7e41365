"""The steps of a request under every adapter: admit, wait, refuse and finish."""

import sys
from collections.abc import Sequence

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import ANSWERED, EXCUSED, RAISED, VIEW_PERMITS, Permit
from pyguard._runtime import waiting
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard, parts_of
from pyguard.middleware._core.answers import Answer, Answers, HeaderList
from pyguard.middleware._core.errors import Raw, note_error, original, refusal_in
from pyguard.middleware._core.escapes import escaped_refusal
from pyguard.middleware._core.spans import Spans
from pyguard.middleware._core.worker_start import connect_when_serving


class Adapter:
    """What a middleware calls to take a request through one guard.

    A request is admitted, may wait, and is then refused or run. One that is run ends with
    ``permit.finish``, or with ``fail`` if it raises.
    """

    # Both return once a permit that is ``waiting`` is admitted or refused.
    wait = staticmethod(waiting.wait)
    wait_async = staticmethod(waiting.wait_async)

    def __init__(self, guard: Guard, app: object = None) -> None:
        """``app`` is what the middleware wraps, which may hold OpenTelemetry's instrumentation."""
        if not isinstance(guard, Guard):
            raise ConfigError(f"guard {show(guard)}: must be a pyguard.Guard")
        self.guard = guard
        self.gate = parts_of(guard).gate
        self._answers = Answers(parts_of(guard).settings.on_refusal)
        self.spans = Spans(guard.name, app)
        connect_when_serving(guard)

    def admit(
        self, raw: Raw, asgi: bool, path: str | None = None, is_exempt: bool = False
    ) -> Permit:
        """Pass a request through the gate. ``path`` is the framework's, if it routes on another."""
        request = self.gate.proxies.request(raw, asgi, path)
        return self.gate.receive(request, self, is_exempt)

    def refuse(self, permit: Permit, refusal: Refused) -> Answer:
        """Build the answer to a refusal, with the request's rate-limit headers."""
        raw = permit.request.raw
        raw[EXCUSED] = raw[ANSWERED] = True  # tells any outer adapter
        answer = self._answers.to(permit.request, refusal, permit.headers())
        has_run = refusal is not permit.refusal
        self.spans.record(permit.request, refusal, answer.status, has_run=has_run)
        return answer

    def fail(self, permit: Permit, error: BaseException, status: int = 0) -> Refused | None:
        """Finish a request that has raised, and return the refusal behind the error, if any.

        ``status`` is the status already sent to the client, or 0.
        """
        refusal = note_error(permit.request.raw, error)
        permit.request.raw.pop(RAISED, None)
        permit.finish(status, refusal or error, False)
        if status:
            self.note_cut_short(permit, error, status)
        return refusal

    def note_cut_short(self, permit: Permit, error: BaseException, status: int) -> None:
        """Note an error in a response that has begun. A refusal is traced, but has no answer."""
        if (refusal := refusal_in(error)) is not None:
            self.spans.record(permit.request, refusal, status, has_run=True)

    def refusal_behind(
        self,
        permit: Permit,
        status: int,
        errors: Sequence[BaseException] | None,
        error: BaseException | None = None,
        framework: str | None = None,
    ) -> Refused | None:
        """The refusal that a framework has turned into this error response, if there is one.

        ``errors`` come from the refusal log, and ``error`` from the framework. ``framework`` names
        its package, and may be left out only inside ``start_response`` or ``send``.
        """
        raw = permit.request.raw
        if ANSWERED in raw:
            return None
        # Some frameworks send the response from their except block.
        error = raw.get(RAISED) or error or sys.exception()
        if isinstance(error, Exception):
            return note_error(raw, error) if status >= 500 else refusal_in(error)
        return escaped_refusal(errors, framework) if errors else None

    def replace(self, permit: Permit, refusal: Refused, headers: HeaderList) -> Answer:
        """Finish a request whose 500 hid a refusal, and build the answer that replaces the 500."""
        self.fail(permit, refusal)
        return self.refuse(permit, refusal).in_place_of(headers)

    def answer_from_view(self, raw: Raw, refusal: Refused, *, asgi: bool) -> Answer:
        """Build the answer to a refusal inside the app. Rate-limit headers are added on exit."""
        ours = original(raw)
        ours.pop(RAISED, None)
        ours[EXCUSED] = ours[ANSWERED] = True
        ours.setdefault(VIEW_PERMITS, []).append(None)
        request = self.gate.proxies.request(raw, asgi)
        answer = self._answers.to(request, refusal, ())
        self.spans.record(request, refusal, answer.status, has_run=False)
        return answer


def handle_error(raw: Raw, error: BaseException) -> Answer | None:
    """For a framework's error hook: return the answer to a refusal, or record any other error."""
    if (context := raw.get(CONTEXT_KEY)) is None or (refusal := note_error(raw, error)) is None:
        return None
    adapter: Adapter = context.adapter
    return adapter.answer_from_view(raw, refusal, asgi=context.request.scope is not None)
