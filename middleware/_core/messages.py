"""Answers as ASGI messages."""

from collections.abc import Awaitable, Callable

from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.errors import Raw

Receive = Callable[[], Awaitable[Raw]]
Send = Callable[[Raw], Awaitable[None]]
App = Callable[[Raw, Receive, Send], Awaitable[None]]

POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013  # a WebSocket's close codes


async def send_answer(scope: Raw, send: Send, answer: Answer) -> None:
    kind = "http" if scope["type"] == "http" else "websocket.http"
    if kind != "http" and "websocket.http.response" not in (scope.get("extensions") or ()):
        code = POLICY_VIOLATION if answer.status == 403 else TRY_AGAIN_LATER
        return await send({"type": "websocket.close", "code": code})
    headers = _encoded(answer.headers)
    await send({"type": f"{kind}.response.start", "status": answer.status, "headers": headers})
    return await send({"type": f"{kind}.response.body", "body": answer.body})


def _encoded(headers: HeaderList) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def headers_of(message: Raw) -> HeaderList:
    pairs = message.get("headers") or ()
    return [(str(name, "latin-1"), str(value, "latin-1")) for name, value in pairs]


def with_refusal_headers(start: Raw, answer: Answer) -> Raw:
    """Add the headers that a refusal must have to the start of an error handler's response."""
    headers = headers_of(start)
    return {**start, "headers": _encoded(headers + answer.essential_headers(headers))}
