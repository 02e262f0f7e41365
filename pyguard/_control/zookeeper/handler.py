"""kazoo's threads and sockets, made safe for process exit and for daemonizing."""

import errno
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler

from pyguard._control.zookeeper.settings import tls_context
from pyguard._runtime import sockets
from pyguard._runtime.threads import start_daemon, unpatched, using_openssl


class Handler(SequentialThreadingHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.sleep_func = time.sleep  # gevent may have patched it since kazoo was imported
        self.closer: threading.Thread | None = None
        self._wake_up: list[sockets.OwnedSocket] = []

    @property
    def is_lost(self) -> bool:
        """Whether the process has closed kazoo's wake-up sockets, which are made only once."""
        return any(each.is_lost for each in self._wake_up)

    def queue_impl(self) -> Any:
        """An unpatched queue: gevent's fails between real threads, and is always patched in."""
        return unpatched("queue", "Queue")()

    def create_socket_pair(self) -> list[sockets.OwnedSocket]:
        self._wake_up = [sockets.OwnedSocket(each) for each in super().create_socket_pair()]
        return self._wake_up

    def create_connection(self, address: tuple[str, int], timeout: float, **options: Any) -> Any:
        sock = sockets.connect(*address, timeout)
        if not options["use_ssl"]:
            return sock
        with using_openssl():
            try:
                context = tls_context(options)
            except ValueError as error:  # a file has changed; kazoo tries again after an OSError
                raise OSError(errno.EINVAL, str(error)) from None
            return sockets.start_tls(sock, context, options["hostname"])

    def select(
        self, readers: list[Any], writers: list[Any], _: object, timeout: float
    ) -> tuple[list[Any], ...]:
        return *sockets.wait_for(readers, writers, timeout), []

    def dispatch_callback(self, callback: Any) -> None:
        """Run a watch in the connection's thread, so that no later reply overtakes it.

        ZooKeeper sends a watch before any reply that shows its change. kazoo's own thread for
        watches would lose that order, and the cache could be older than a reply.
        """
        callback.func(*callback.args)

    def spawn(self, func: Callable[..., object], *args: Any, **kwargs: Any) -> threading.Thread:
        return start_daemon(partial(func, *args, **kwargs), "pyguard-kazoo")

    def stop(self) -> None:
        """Stop the threads, but not from kazoo's exit hook, which would wait with no timeout."""
        if self.closer is not None and self.closer is threading.current_thread():
            self._running = True  # so that a partial start is cleaned up too
            super().stop()
