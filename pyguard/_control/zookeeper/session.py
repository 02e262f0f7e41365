"""One kazoo client, with a read cache that its watches invalidate."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import (
    AuthFailedError,
    BadVersionError,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
)
from kazoo.protocol.states import KeeperState
from kazoo.retry import KazooRetry
from kazoo.security import CREATOR_ALL_ACL, make_acl

from pyguard._control.zookeeper.handler import Handler
from pyguard._control.zookeeper.nodes import REPORTS
from pyguard._control.zookeeper.settings import Ensemble
from pyguard._runtime.threads import start_daemon

ROOT = ""
_CALL_SECONDS = 3
Node = tuple[bytes | None, Any]  # its data and its stat
# Other services, with logins of their own, must be able to make their roots in a chroot.
_SHARED = make_acl("world", "anyone", read=True, create=True)


def _admits_anyone(acl: Sequence[Any]) -> bool:
    return any(each.id.scheme in ("world", "ip") for each in acl)


class _LastWarning(logging.Logger):
    """Keeps only kazoo's last warning: it warns on every retry, and debug lines show the login."""

    last = "no server answers"

    def __init__(self) -> None:
        super().__init__("pyguard.kazoo", logging.WARNING)

    def handle(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith("Transition"):
            self.last = record.getMessage()


class Session:
    """A connection whose paths are relative to ``root``.

    kazoo's threads only mark cache entries as stale, and call ``wake``.
    """

    def __init__(self, ensemble: Ensemble, root: str, wake: Callable[[], object]) -> None:
        self.root = root
        self._wake = wake
        self._cache: dict[tuple[str, str], Any] = {}
        self._stale: list[str | None] = []  # None is everything
        self._changes = 0
        self._warnings = _LastWarning()
        # Left to itself, kazoo backs off for up to an hour.
        retry = KazooRetry(max_tries=-1, delay=0.1, max_delay=1, sleep_func=time.sleep)
        self._client = KazooClient(
            **ensemble.options, handler=Handler(), connection_retry=retry, logger=self._warnings
        )
        self._client.add_listener(self._on_state)
        try:
            self._client.start_async()
        except Exception:
            self._stop()  # some of its threads may have started
            raise

    @property
    def is_lost(self) -> bool:
        """Whether the process has closed its descriptors, so that it can never connect again."""
        return bool(self._client.handler.is_lost)

    @property
    def changes(self) -> int:
        """A count that rises whenever anything that was read, reports aside, may have changed."""
        self._drop_stale()
        return self._changes

    def check(self) -> None:
        """Raise unless the client is connected."""
        if self._client.client_state == KeeperState.AUTH_FAILED:
            raise AuthFailedError
        if not self._client.connected:
            raise ConnectionError(self._warnings.last)

    def close(self) -> None:
        """Close the client in another thread, since kazoo first finishes any attempt to connect."""
        try:
            start_daemon(self._stop, "pyguard-zookeeper-close")
        except RuntimeError:  # none can be started
            self._stop()

    def _stop(self) -> None:
        self._client.handler.closer = threading.current_thread()
        with suppress(Exception):
            self._client.stop()
        with suppress(Exception):
            self._client.close()

    def invalidate(self, path: str | None = None) -> None:
        self._stale.append(None if path is None else self._full(path))

    def children(self, path: str) -> list[str]:
        """List a node's children, creating the node if it is missing."""
        found: list[str] = self._cached("children", path, self._list)
        return found

    def children_if_any(self, path: str) -> list[str]:
        return self.children(path) if self.get(path) else []

    def get(self, path: str) -> Node | None:
        found: Node | None = self._cached("data", path, self._read)
        return found

    def prefetch(self, paths: Sequence[str]) -> None:
        """Read nodes into the cache in one round trip. ``get`` deals with any that fail."""
        self._drop_stale()
        missing = [path for path in map(self._full, paths) if ("data", path) not in self._cache]
        calls = [(path, self._client.get_async(path, self._on_change)) for path in missing]
        for path, call in calls:
            with suppress(NoNodeError, NoAuthError):
                self._cache["data", path] = self._call(call)

    def is_root_exposed(self) -> bool:
        """Whether anyone has rights to the root, though we would not have made it so."""
        own = self._client.default_acl
        return bool(own and not _admits_anyone(own) and self._cached("acl", ROOT, self._is_exposed))

    def commit(self, wanted: Mapping[str, bytes | None], seen: Mapping[str, Node]) -> bool:
        """Write or delete nodes at one stroke. False if any of them is not as it was seen."""
        change = self._client.transaction()
        for path, data in wanted.items():
            full, node = self._full(path), seen.get(path)
            if node is None:
                self.children(path.rpartition("/")[0])  # which makes the parent
                change.create(full, data or b"")
                if data is None:  # ZooKeeper has no other test that a node is absent
                    change.delete(full)
            elif data is None:
                change.delete(full, node[1].version)
            else:
                change.set_data(full, data, node[1].version)
        is_done = self._commit(change)
        for path in wanted:
            self.invalidate(path)
            self.invalidate(path.rpartition("/")[0])
        return is_done

    def replace(self, path: str, data: bytes) -> Any:
        """Set a node's data, whatever it was. Returns its stat, or ``None`` if it is missing."""
        with suppress(NoNodeError):
            return self._call(self._client.set_async(self._full(path), data))
        return None

    def stats(self, paths: Sequence[str]) -> dict[str, Any]:
        """The stat of each node that exists, in one round trip and with no watch."""
        calls = {path: self._client.exists_async(self._full(path)) for path in paths}
        found = {}
        for path, call in calls.items():
            with suppress(NoAuthError):
                found[path] = self._call(call)
        return {path: stat for path, stat in found.items() if stat}

    def delete(self, path: str, version: int = -1) -> None:
        with suppress(NoNodeError, BadVersionError):
            self._call(self._client.delete_async(self._full(path), version))
        self.invalidate(path)

    def put_ephemeral(self, path: str, data: bytes) -> None:
        """Create an ephemeral node, or take it over atomically from an earlier session."""
        node, full = self.get(path), self._full(path)
        if node is not None and node[1].ephemeralOwner == (self._client.client_id or [0])[0]:
            return
        change = self._client.transaction()
        if node is not None:
            change.delete(full)
        change.create(full, data, ephemeral=True)
        self._commit(change)
        self.invalidate(path)
        self._wake()  # to watch it, or to try again after a race

    def _commit(self, change: Any) -> bool:
        """Run a transaction. False if it has lost a race."""
        for result in self._call(change.commit_async()):
            if isinstance(result, NoNodeError | NodeExistsError | BadVersionError):
                return False
            if isinstance(result, Exception) and not isinstance(result, RolledBackError):
                raise result
        return True

    def _full(self, path: str) -> str:
        return f"{self.root}/{path}".rstrip("/")

    def _on_state(self, state: object) -> None:
        self._stale.append(None)  # kazoo drops its watches with the connection
        self._wake()

    def _on_change(self, event: Any) -> None:
        self._stale.append(event.path)
        self._wake()

    def _call(self, result: Any) -> Any:
        return result.get(timeout=_CALL_SECONDS)  # by default it blocks throughout an outage

    def _drop_stale(self) -> None:
        while self._stale:
            stale = self._stale.pop()
            self._changes += not f"{stale}/".startswith(f"{self._full(REPORTS)}/")
            if stale is None:
                self._cache.clear()
            else:
                for kind in ("children", "data", "acl"):
                    self._cache.pop((kind, stale), None)

    def _cached(self, kind: str, path: str, read: Callable[[str], Any]) -> Any:
        self._drop_stale()
        key = kind, self._full(path)
        if key not in self._cache:
            self._cache[key] = read(key[1])
        return self._cache[key]

    def _list(self, path: str) -> Any:
        try:
            return self._call(self._client.get_children_async(path, self._on_change))
        except NoNodeError:
            self._make(path)
            return self._call(self._client.get_children_async(path, self._on_change))

    def _is_exposed(self, path: str) -> bool:
        return _admits_anyone(self._call(self._client.get_acls_async(path))[0])

    def _make(self, path: str) -> None:
        """Create a node, and any of its parents that are missing."""
        acl = self._client.default_acl
        if acl == CREATOR_ALL_ACL and self.root.startswith(f"{path}/"):  # not the user's own ACL
            acl = [*acl, _SHARED]
        with suppress(NodeExistsError):
            try:
                self._call(self._client.create_async(path, acl=acl))
            except NoNodeError:
                self._make(path.rpartition("/")[0])
                self._call(self._client.create_async(path, acl=acl))
        self._stale.append(path)

    def _read(self, path: str) -> Any:
        while True:
            with suppress(NoNodeError):
                return self._call(self._client.get_async(path, self._on_change))
            if not self._call(self._client.exists_async(path, self._on_change)):
                return None
