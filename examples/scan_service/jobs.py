"""Full scans in the background. The engine remembers each verdict, so any worker can look it up."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from pyguard import Guard

from .engine_client import call_engine

BACKLOG = 8


class Jobs:
    """Both semaphores count across all workers, and with Redis across all hosts."""

    def __init__(self, guard: Guard) -> None:
        # A job keeps its sample in memory until it ends, so their number needs a bound.
        self._backlog = guard.semaphore("backlog", BACKLOG, per_key=4)
        self._running = guard.semaphore("running", 2)
        self._threads = ThreadPoolExecutor(BACKLOG)

    def submit(self, customer: str, sample: bytes) -> str:
        """Return the sample's hash. If the backlog is full, ``Overloaded`` becomes a 503."""
        digest = hashlib.sha256(sample).hexdigest()
        with ExitStack() as stack:
            stack.enter_context(self._backlog.slot(customer))
            job = self._threads.submit(self._scan, digest, sample)
            place = stack.pop_all()  # it outlives the request
        job.add_done_callback(lambda _: place.close())
        return digest

    def _scan(self, digest: str, sample: bytes) -> None:
        try:
            with self._running.slot(wait="1m"):
                call_engine("/scan", sample, timeout=10)
        except Exception:  # a future would keep it to itself
            logging.exception("the scan of %s failed", digest)
