"""What an ASGI request can tell of its wait: its socket, or else the event loop's lag."""

import asyncio
import time
import weakref
from typing import Any

_PERIOD = 0.02
_LATE = 0.005
# A connection takes several turns of the loop from its accept to its app, so what arrived during
# a long turn is still on its way for this many more.
_TURNS = 5


def descriptor_behind(receive: Any) -> int:
    """The connection's descriptor, if the server is uvicorn and nothing has wrapped it; or -1."""
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if not hasattr(transport, "get_extra_info"):
        return -1
    connection = transport.get_extra_info("socket")  # type: ignore[union-attr]
    return -1 if connection is None else int(connection.fileno())


class _Watch:
    """A timer on one loop. How overdue it is, is how long the loop has not kept up."""

    def __init__(self) -> None:
        self._arm()

    def _arm(self) -> None:
        self.due = time.monotonic() + _PERIOD
        asyncio.get_running_loop().call_later(_PERIOD, self._ring, _TURNS)

    def _ring(self, turns: int) -> None:
        if turns and time.monotonic() - self.due > _LATE:
            asyncio.get_running_loop().call_soon(self._ring, turns - 1)
        else:
            self._arm()


_watches: weakref.WeakKeyDictionary[object, _Watch] = weakref.WeakKeyDictionary()


def loop_lag() -> int | None:
    """In nanoseconds; ``None`` off an asyncio loop."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    watch = _watches.get(loop) or _watches.setdefault(loop, _Watch())
    return int(max(0, time.monotonic() - watch.due) * 1e9)
