"""Finds the server that holds a key, and connects to it. No request blocks here."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import cycle, islice
from typing import Any, TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ConnectionError, RedisError, ResponseError

from pyguard._redis.pools import Options
from pyguard._redis.settings import Deployment, new_connection
from pyguard._runtime.threads import using_openssl

T = TypeVar("T")
Address = tuple[str, int] | None  # None is the one server that the settings name
_REDIRECT = re.compile(r"(MOVED|ASK) (\d{1,5}) (\S*):(\d{1,5})")


@contextmanager
def _fails_as(problem: str) -> Iterator[None]:
    """Make any error a failure of this server. Junk from one can raise nearly any kind."""
    try:
        yield
    except (RedisError, OSError):
        raise
    except Exception as error:
        raise ConnectionError(f"{problem}: {str(error) or type(error).__name__}") from None


class Topology:
    """One endpoint, or a cluster. An endpoint that redirects a call is a cluster from then on.

    ``timeout`` is for each step of connecting.
    """

    def __init__(self, deployment: Deployment, timeout: float) -> None:
        self._deployment = deployment
        self._timeout = timeout
        self.is_cluster = bool(deployment.seeds)
        self.has_redirected = self.knows_slots = False
        self._seeds: set[Address] = {*deployment.seeds} or {None}
        self._nodes: list[Address] = [*deployment.seeds] or [None]  # to ask for the slots
        self._owners: list[Address] = [None] * REDIS_CLUSTER_HASH_SLOTS

    def discover(self) -> set[Address]:
        """Look up the servers that hold buckets."""
        if not self.is_cluster:
            return {None}
        self._owners, members = self._ask_any(self._nodes, self._options, self._ask_for_slots)
        wanted = self._seeds | members  # the seeds may all be replaced one day
        self._nodes = [each for each in self._nodes if each in wanted]
        self._nodes += wanted.difference(self._nodes)
        return set(self._owners)

    def address_of(self, key: bytes) -> Address:
        return self._owners[key_slot(key)] if self.is_cluster else None

    def keys_on(self, address: Address, new_key: Callable[[], bytes], most: int) -> list[bytes]:
        """Keys to send to a server. If its slots are known, one of its own, or else none."""
        if not self.knows_slots:
            return [new_key() for _ in range(most)]
        tries = 20 * REDIS_CLUSTER_HASH_SLOTS if address in self._owners else 0
        keys = (new_key() for _ in range(tries))
        return [*islice((key for key in keys if self.address_of(key) == address), 1)]

    def redirect(self, error: str, source: Address) -> Address:
        """Learn from a MOVED or an ASK of ``source``, and return the server that it names."""
        found = _REDIRECT.fullmatch(error)
        if not found or int(found[2]) >= REDIS_CLUSTER_HASH_SLOTS or self._deployment.sentinels:
            raise OSError(f"the server redirects a call where it cannot go: {error}")
        self.is_cluster = self.has_redirected = True
        host = found[3] or self._options(source).get("host", "localhost")
        address = self._address(host, int(found[4]))
        if found[1] == "MOVED":
            self._owners[int(found[2])] = address
        return address

    def connect(self, address: Address) -> Any:
        return self._connect(self._options(address))

    def _options(self, address: Address) -> Options:
        return self._deployment.options_at(address)

    def _address(self, host: str, port: int) -> tuple[str, int]:
        remap = self._deployment.remap
        try:
            host, port = remap((host, port)) if remap else (host, port)
        except Exception as error:
            raise OSError(f"address_remap raised {error!r} for {host}:{port}") from None
        return host, port

    @_fails_as("cannot connect")
    def _connect(self, options: Options) -> Any:
        connection = new_connection(options, self._timeout)
        with using_openssl() if options.get("ssl") else nullcontext():
            connection.connect()
        return connection

    def _ask_any(
        self, servers: list[Any], options_of: Callable[[Any], Options], ask: Callable[[Any], T]
    ) -> T:
        """Return the first server's answer. One that fails moves to the end of ``servers``."""
        for attempts_left in reversed(range(len(servers))):
            try:
                connection = self._connect(options_of(servers[0]))
                try:
                    return ask(connection)
                finally:
                    connection.disconnect()
            except (RedisError, OSError):
                servers.append(servers.pop(0))
                if not attempts_left:
                    raise
        raise ConnectionError("no server is known")

    @_fails_as("the reply to CLUSTER SLOTS is malformed")
    def _ask_for_slots(self, connection: Any) -> tuple[list[Address], set[Address]]:
        connection.send_command("CLUSTER", "SLOTS")
        try:
            ranges = connection.read_response()
        except ResponseError:  # it is forbidden, so start from this node and follow its redirects
            self.knows_slots, members = False, {*self._nodes, *self._owners} - {None}
            return [self._nodes[0]] * REDIS_CLUSTER_HASH_SLOTS, members
        owners: list[Address] = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = set()
        for first, last, *nodes in ranges:
            if not 0 <= first <= last < REDIS_CLUSTER_HASH_SLOTS:
                raise ValueError(f"there are no slots {first} to {last}")
            found = [self._address((n[0] or b"").decode() or connection.host, n[1]) for n in nodes]
            owners[first : last + 1] = [found[0]] * (last + 1 - first)
            members.update(found)
        if None in owners:
            raise ConnectionError("some of the cluster's slots have no server")
        self.knows_slots = True
        return owners, members


class Sentinel(Topology):
    def __init__(self, deployment: Deployment, timeout: float) -> None:
        super().__init__(deployment, timeout)
        self._sentinels = list(deployment.sentinels)
        self._primary: Address = None

    def discover(self) -> set[Address]:
        try:
            self._primary = self._ask_any(self._sentinels, dict, self._ask_for_primary)
        except (RedisError, OSError):
            if self._primary is None:  # otherwise the last one known may well still be it
                raise
        return {self._primary}

    def watch(self) -> Generator[bool, None, None]:
        """Yield, for each poll of a sentinel, whether the primary has changed since ``discover``.

        Every worker of the fleet polls, so the connection stays open between polls.
        """
        for options in cycle(self._deployment.sentinels):
            with suppress(RedisError, OSError):
                connection = self._connect(options)
                try:
                    while True:
                        primary = self._ask_for_primary(connection)
                        yield self._primary not in (None, primary)
                finally:
                    connection.disconnect()
            yield False

    def address_of(self, key: bytes) -> Address:
        return self._primary

    @_fails_as("the sentinel's reply is malformed")
    def _ask_for_primary(self, connection: Any) -> Address:
        service = self._deployment.service
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if not (found := connection.read_response()):
            raise ConnectionError(f"the sentinels know no service called {service!r}")
        return self._address(found[0].decode(), int(found[1]))


def topology_of(deployment: Deployment, timeout: float) -> Topology:
    return (Sentinel if deployment.sentinels else Topology)(deployment, timeout)
