"""The WSGI adapter's slow paths. An admitted request stays in compiled code."""

from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.permit import ANSWERED, Permit
from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.drain import drain_behind_app, refusal_body
from pyguard.middleware._core.errors import watch_input


class WSGIAdapter(Adapter):
    """What ``WSGIFastPath`` calls for refusals, error responses and routes with a breaker."""

    watch_input = staticmethod(watch_input)

    def send_refusal(self, permit: Permit, start_response: StartResponse) -> Iterable[bytes]:
        assert permit.refusal is not None
        return self.send(permit, self.refuse(permit, permit.refusal), start_response, None)

    def send(
        self, permit: Permit, answer: Answer, start_response: StartResponse, exc_info: Any
    ) -> list[bytes]:
        permit.request.raw.pop(CONTEXT_KEY, None)
        # uWSGI takes a second start_response without exc_info, and with it loses the body.
        if exc_info and "uwsgi.version" not in permit.request.raw:
            start_response(answer.status_line, answer.headers, exc_info)
        else:
            start_response(answer.status_line, answer.headers)
        return refusal_body(permit.request.raw, answer.body)

    def review(
        self, permit: Permit, status: int, headers: HeaderList, errors: Any, exc_info: Any
    ) -> Answer | None:
        """Check an error response for a refusal. Returns the answer to send instead, if any."""
        refusal = self.refusal_behind(permit, status, errors, exc_info and exc_info[1])
        environ = permit.request.raw
        if refusal is not None:
            if status == 500:
                return self.replace(permit, refusal, headers)
            answer = self.answer_from_view(environ, refusal, asgi=False)
            headers += answer.essential_headers(headers)
        if ANSWERED in environ:
            drain_behind_app(environ, headers)
        return None

    def forget_headers(self, *parts_of_server: object) -> None:
        """Clear gunicorn's headers, which a second ``start_response`` would add to."""
        for part in parts_of_server:
            response: Any = getattr(part, "__self__", None)
            if type(response).__module__.startswith("gunicorn.") and not response.headers_sent:
                response.headers, response.response_length = [], None

    def watch_write(
        self, permit: Permit, status: int, write: Callable[[bytes], Any]
    ) -> Callable[[bytes], Any]:
        def watched(data: bytes) -> Any:
            permit.answered(status)
            try:
                return write(data)
            except Exception:
                permit.abandoned()
                raise

        return watched
