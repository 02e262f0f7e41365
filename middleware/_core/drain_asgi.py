"""Drains a refused ASGI request's body, so that the client gets its answer."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pyguard._native.adapters.asgi import last_header
from pyguard.middleware._core.drain import MAX_BYTES, drain_after_close
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.loops import run_for

_MAX_SECONDS = 2


def drain_elsewhere(scope: Raw, receive: object) -> bool:
    """Have the body drained without the loop's tasks, which only uvicorn allows. False if not.

    uvicorn itself discards a body on a keep-alive connection. It closes any other without waiting.
    """
    transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
    if not hasattr(transport, "get_extra_info") or scope.get("http_version") not in ("1.0", "1.1"):
        return False
    wish = (last_header(scope, b"connection") or b"").lower()
    if scope["http_version"] == "1.1" and b"close" not in wish:
        return True
    if (connection := transport.get_extra_info("socket")) is not None:
        drain_after_close(connection.fileno())
    return connection is not None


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
