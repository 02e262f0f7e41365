"""Helpers that hold a semaphore's slots, and look at who does."""

import threading
from contextlib import ExitStack

from pyguard import Overloaded
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

LONG = "1h"  # a wait that no test outlasts


def hold(semaphore, *keys, wait=0):
    """Take a slot for each key. They are released when the result is closed."""
    with ExitStack() as stack:
        for key in keys or [""]:
            stack.enter_context(semaphore.slot(key, wait))
        return stack.pop_all()


def is_free(semaphore, key=""):
    try:
        with semaphore.slot(key):
            return True
    except Overloaded:
        return False


def figures(guard):
    return guard.stats()["semaphores"]["engine"]


def await_waiters(guard, count):
    wait_until(lambda: figures(guard)["waiting"] == count)


class Waiter(threading.Thread):
    """Waits for a slot, and holds it until ``end``."""

    def __init__(self, semaphore, key="", wait=LONG):
        super().__init__(daemon=True)
        self._slot, self._may_end = semaphore.slot(key, wait), threading.Event()
        self.has_slot = self.is_refused = False
        self.start()

    def run(self):
        try:
            with self._slot:
                self.has_slot = True
                self._may_end.wait()
        except Overloaded:
            self.is_refused = True

    def served(self):
        wait_until(lambda: self.has_slot)
        return self

    def end(self):
        self._may_end.set()
        self.join(TIMEOUT)
        assert not self.is_alive()
