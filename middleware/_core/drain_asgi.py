"""Drains a refused ASGI request's body, so that the client gets its answer."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pyguard.middleware._core.drain import MAX_BYTES
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.loops import run_for

_MAX_SECONDS = 2


def may_have_body(scope: Raw) -> bool:
    """Whether an ASGI request may have a body. Under HTTP/2 no header need announce one."""
    headers = dict(scope.get("headers") or ())
    if (length := headers.get(b"content-length")) is not None:
        return bool(length != b"0")
    return b"transfer-encoding" in headers or scope.get("method") in ("PATCH", "POST", "PUT")


def server_drains(scope: Raw, receive: object) -> bool:
    """Whether the server discards an unread body. Only uvicorn does, and only on keep-alive."""
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if not hasattr(transport, "get_extra_info") or scope.get("http_version") != "1.1":
        return False
    return b"close" not in dict(scope["headers"]).get(b"connection", b"").lower()


def hangs_up_at_once(scope: Raw) -> bool:
    """Whether the server may close once the Content-Length is sent: granian, known by this key."""
    return "http.response.pathsend" in (scope.get("extensions") or ())


async def drain_async(read: Callable[[], Awaitable[int | None]]) -> None:
    """Discard an ASGI body. ``read`` returns the size of its next part, or None at its end."""

    async def discard() -> None:
        left = MAX_BYTES
        while left >= 0 and (size := await read()) is not None:
            left -= size or 1

    with suppress(Exception):  # outer middleware rejects the body, but the answer is sent
        await run_for(_MAX_SECONDS, discard)
