"""One kazoo client, and a cache of what it has read that its watches keep honest."""

import errno
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import AuthFailedError, BadVersionError, NodeExistsError, NoNodeError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol.states import KeeperState
from kazoo.retry import KazooRetry

from pyguard.fleet.zookeeper.settings import Ensemble, tls_context
from pyguard.threads import start_daemon, unpatched, using_openssl

ROOT = ""
_CALL_SECONDS = 3
Node = tuple[bytes | None, Any]  # its data and its stat


class _Complaints(logging.Logger):
    """Keeps kazoo's last warning. It warns of each attempt, and its debug lines hold the login."""

    last = "no server answers"

    def __init__(self) -> None:
        super().__init__("pyguard.kazoo", logging.WARNING)

    def handle(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith("Transition"):
            self.last = record.getMessage()


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """kazoo's threads, kept out of the way of the process's exit; and its sockets, with our TLS."""

    closer: threading.Thread | None = None

    def queue_impl(self) -> Any:
        """gevent's fails between real threads, and is patched in even if threads are left alone."""
        return unpatched("queue", "Queue")()

    def create_connection(self, address: Any, timeout: float, **options: Any) -> Any:
        if not options["use_ssl"]:
            return super().create_connection(address, timeout=timeout)
        with super().create_connection(address, timeout=timeout) as plain, using_openssl():
            try:
                context = tls_context(options)
            except ValueError as error:  # a file has changed; kazoo tries again after an OSError
                raise OSError(errno.EINVAL, str(error)) from None
            return context.wrap_socket(plain, server_hostname=options["hostname"])

    def spawn(self, func: Callable[..., object], *args: Any, **kwargs: Any) -> threading.Thread:
        return start_daemon(partial(func, *args, **kwargs), "pyguard-kazoo")

    def stop(self) -> None:
        """kazoo also makes it an exit hook, where it would wait for threads with no limit."""
        if self.closer is not None and self.closer is threading.current_thread():
            super().stop()


class Session:
    """Paths are under ``root``. kazoo's threads only note that something changed, and ``wake``."""

    def __init__(self, ensemble: Ensemble, root: str, wake: Callable[[], object]) -> None:
        self.root = root
        self._wake = wake
        self._cache: dict[tuple[str, str], Any] = {}
        self._stale: list[str | None] = []  # None is everything
        self._complaints = _Complaints()
        handler = _Handler()
        handler.sleep_func = time.sleep  # gevent may have patched it since kazoo was imported
        # Left to itself, kazoo backs off for up to an hour.
        retry = KazooRetry(max_tries=-1, delay=0.1, max_delay=1, sleep_func=time.sleep)
        self._client = KazooClient(
            **ensemble.options, handler=handler, connection_retry=retry, logger=self._complaints
        )
        self._client.add_listener(self._on_state)
        self._client.start_async()

    def check(self) -> None:
        """Raises unless it is connected."""
        if self._client.client_state == KeeperState.AUTH_FAILED:
            raise AuthFailedError
        if not self._client.connected:
            raise ConnectionError(self._complaints.last)

    def close(self) -> None:
        """In another thread, since kazoo first waits out its attempt to connect."""

        def stop() -> None:
            self._client.handler.closer = threading.current_thread()
            with suppress(Exception):
                self._client.stop()
            with suppress(Exception):
                self._client.close()

        start_daemon(stop, "pyguard-zookeeper-close")

    def forget(self, path: str | None = None) -> None:
        self._stale.append(None if path is None else self._full(path))

    def children(self, path: str) -> list[str]:
        """The node is made if it is missing."""
        found: list[str] = self._cached("children", path, self._list)
        return found

    def get(self, path: str) -> Node | None:
        found: Node | None = self._cached("data", path, self._read)
        return found

    def put(self, path: str, data: bytes) -> None:
        full = self._full(path)
        try:
            self._call(self._client.set_async(full, data))
        except NoNodeError:
            self._call(self._client.create_async(full, data))
        self.forget(path)

    def swap(self, path: str, old: Node | None, data: bytes) -> None:
        """Write it, unless somebody else has since ``old`` was read."""
        with suppress(NodeExistsError, NoNodeError, BadVersionError):
            if old is None:
                self._call(self._client.create_async(self._full(path), data))
            else:
                self._call(self._client.set_async(self._full(path), data, old[1].version))
        self.forget(path)

    def delete(self, path: str, version: int = -1) -> None:
        with suppress(NoNodeError, BadVersionError):
            self._call(self._client.delete_async(self._full(path), version))
        self.forget(path)

    def hold(self, path: str, data: bytes) -> None:
        """Make it an ephemeral node of this session, with no gap if an earlier one has it."""
        node, full = self.get(path), self._full(path)
        if node is not None and node[1].ephemeralOwner == (self._client.client_id or [0])[0]:
            return
        change = self._client.transaction()
        if node is not None:
            change.delete(full)
        change.create(full, data, ephemeral=True)
        results = self._call(change.commit_async())
        self.forget(path)
        if not any(isinstance(each, NoNodeError | NodeExistsError) for each in results):
            errors = [each for each in results if isinstance(each, Exception)]
            if errors:
                raise min(errors, key=lambda error: getattr(error, "code", 0))
        self._wake()  # to watch it, or to try again after a race

    def _full(self, path: str) -> str:
        return f"{self.root}/{path}".rstrip("/")

    def _on_state(self, state: object) -> None:
        self._stale.append(None)  # kazoo drops its watches with the connection
        self._wake()

    def _on_change(self, event: Any) -> None:
        self._stale.append(event.path)
        self._wake()

    def _call(self, result: Any) -> Any:
        return result.get(timeout=_CALL_SECONDS)  # it would wait for as long as an outage lasts

    def _cached(self, kind: str, path: str, read: Callable[[str], Any]) -> Any:
        while self._stale:
            if (stale := self._stale.pop()) is None:
                self._cache.clear()
            else:
                self._cache.pop(("children", stale), None)
                self._cache.pop(("data", stale), None)
        key = kind, self._full(path)
        if key not in self._cache:
            self._cache[key] = read(key[1])
        return self._cache[key]

    def _list(self, path: str) -> Any:
        try:
            return self._call(self._client.get_children_async(path, self._on_change))
        except NoNodeError:
            self._call(self._client.ensure_path_async(path))
            return self._call(self._client.get_children_async(path, self._on_change))

    def _read(self, path: str) -> Any:
        if self._call(self._client.exists_async(path, self._on_change)):
            with suppress(NoNodeError):
                return self._call(self._client.get_async(path))
        return None
