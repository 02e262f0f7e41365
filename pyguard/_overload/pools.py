"""Reads how much work is waiting for a thread of this process's pools."""

import sys
import threading
from contextlib import suppress


def pool_waiting() -> int:
    """The calls that wait for anyio's threads or a ``ThreadPoolExecutor``'s. It never raises."""
    waiting = 0
    for count in (_waiting_for_anyio, _waiting_for_executors):
        # No loop may be running, a thread may start meanwhile, or a library may have changed.
        with suppress(Exception):
            waiting += count()
    return waiting


def _waiting_for_anyio() -> int:
    to_thread = sys.modules.get("anyio.to_thread")
    # anyio imports a backend on first use. Until then nothing waits, and an import would be slow.
    if to_thread is None or sys.modules.keys().isdisjoint(
        ("anyio._backends._asyncio", "anyio._backends._trio")
    ):
        return 0
    return int(to_thread.current_default_thread_limiter().statistics().tasks_waiting)


def _waiting_for_executors() -> int:
    module = sys.modules.get("concurrent.futures.thread")
    if module is None:
        return 0
    queues = module._threads_queues  # by thread; the standard library has no public list
    own = queues.get(threading.current_thread())  # the server's, which is in front of the app
    return sum(queue.qsize() for queue in set(queues.values()) if queue is not own)
