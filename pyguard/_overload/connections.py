"""Counts this process's connections. Under HTTP/1, each has at most one request waiting."""

import os
import sys
import time

from pyguard._native.base.syscalls import identity
from pyguard._native.overload.server_queue import SOME
from pyguard._native.overload.sockets import count_files, listening_sockets, queue_length


class Connections:
    """A ``connections`` for ``ServerQueue``: every socket, and those not yet accepted."""

    def __init__(self) -> None:
        self._next_search = 0.0
        self._files = sys.maxsize  # the fewest seen, so that the count errs on the high side
        self._listeners: list[tuple[int, int]] = []

    def __call__(self) -> int:
        if (now := time.monotonic()) >= self._next_search:
            self._files = min(self._files, count_files())
            self._listeners = [(fd, its[1]) for fd in listening_sockets() if (its := identity(fd))]
            self._next_search = now + 1
        waiting = [queue_length(*listener) for listener in self._listeners]
        sockets = open_descriptors() - self._files
        return SOME if SOME in waiting or sockets <= 0 else sockets + sum(waiting)


def open_descriptors() -> int:
    """Since Linux 6.2, the directory's size is the count."""
    try:
        size = os.stat("/dev/fd").st_size if sys.platform == "linux" else 0
        return size or len(os.listdir("/dev/fd"))
    except OSError:
        return sys.maxsize // 2  # none is free
