"""Answers as ASGI messages."""

from collections.abc import Awaitable, Callable

from pyguard._native.adapters.asgi import encode_headers
from pyguard.middleware._core.answers import Answer, HeaderList
from pyguard.middleware._core.errors import Raw

Receive = Callable[[], Awaitable[Raw]]
Send = Callable[[Raw], Awaitable[None]]
App = Callable[[Raw, Receive, Send], Awaitable[None]]

POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013  # a WebSocket's close codes


async def send_answer(scope: Raw, send: Send, answer: Answer) -> None:
    start, body = "http.response.start", "http.response.body"
    if scope["type"] != "http":
        if "websocket.http.response" not in (scope.get("extensions") or ()):
            code = POLICY_VIOLATION if answer.status == 403 else TRY_AGAIN_LATER
            return await send({"type": "websocket.close", "code": code})
        start, body = f"websocket.{start}", f"websocket.{body}"
    await send({"type": start, "status": answer.status, "headers": encode_headers(answer.headers)})
    return await send({"type": body, "body": answer.body})


def headers_of(message: Raw) -> HeaderList:
    pairs = message.get("headers") or ()
    return [(str(name, "latin-1"), str(value, "latin-1")) for name, value in pairs]


def with_refusal_headers(start: Raw, answer: Answer) -> Raw:
    """Add the headers that a refusal must have to the start of an error handler's response."""
    headers = headers_of(start)
    return {**start, "headers": encode_headers(headers + answer.essential_headers(headers))}
