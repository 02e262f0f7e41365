"""Helpers that hold a semaphore's slots, and look at who does."""

import threading
from contextlib import ExitStack

from pyguard import Overloaded
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

KEY = "pyguard:1:test:semaphore:engine"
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
    """Wait until the host has so many. A waiter is counted a moment before it has its ticket."""
    tickets = guard.semaphore("engine")._tickets
    wait_until(lambda: figures(guard)["waiting"] == count == tickets.waiters)


def in_redis(server):
    """For each host: when Redis last heard from it, its holders, and its waiters."""
    found = []
    for value in server.client.hvals(KEY):
        if b"," in value:
            _, heard_at, entries = value.split(b" ")
            holders, waiters = entries.split(b",")
            found.append((int(heard_at), len(holders) // 28, len(waiters) // 40))
    return found


def await_redis(server, holders, waiters=0):
    def counts():
        hosts = in_redis(server)
        return sum(its[1] for its in hosts), sum(its[2] for its in hosts)

    wait_until(lambda: counts() == (holders, waiters))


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
