"""The two sources of an ASGI request's queue delay: its socket, and the event loop's lag."""

import asyncio
import time
import weakref
from typing import Any

_PERIOD = 0.02
_LATE = 0.005
# A connection takes several loop iterations from accept to the app, so one that arrived during a
# long iteration is still on its way for this many more.
_TURNS = 5


def descriptor_behind(receive: Any) -> int:
    """The connection's descriptor, if the server is uvicorn and nothing has wrapped it; or -1."""
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if not hasattr(transport, "get_extra_info"):
        return -1
    connection = transport.get_extra_info("socket")  # type: ignore[union-attr]
    return -1 if connection is None else int(connection.fileno())


class _LagTimer:
    """A repeating timer on one loop. The time by which it is overdue is the loop's lag."""

    def __init__(self) -> None:
        self._arm()

    def _arm(self) -> None:
        self.due = time.monotonic() + _PERIOD
        asyncio.get_running_loop().call_later(_PERIOD, self._fire, _TURNS)

    def _fire(self, turns: int) -> None:
        if turns and time.monotonic() - self.due > _LATE:
            asyncio.get_running_loop().call_soon(self._fire, turns - 1)
        else:
            self._arm()


_watches: weakref.WeakKeyDictionary[object, _LagTimer] = weakref.WeakKeyDictionary()


def loop_lag() -> int | None:
    """The running loop's lag in nanoseconds, or ``None`` outside asyncio."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    watch = _watches.get(loop) or _watches.setdefault(loop, _LagTimer())
    return int(max(0, time.monotonic() - watch.due) * 1e9)
