"""Finds the server that holds a key, and connects to it. Only the link's threads block here."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import cycle
from typing import Any, TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ConnectionError, RedisError

from pyguard._redis.pools import Options
from pyguard._redis.settings import Deployment, new_connection
from pyguard._runtime.threads import using_openssl

T = TypeVar("T")
Address = tuple[str, int] | None  # None is the one server that the settings name


class Topology:
    """A single server. ``timeout`` is for each step of connecting."""

    def __init__(self, deployment: Deployment, timeout: float) -> None:
        self._deployment = deployment
        self._timeout = timeout

    def discover(self) -> set[Address]:
        """Look up the servers that hold buckets."""
        return {None}

    def key_on_each(self, prefix: bytes) -> Iterable[bytes]:
        """One key for each server that holds buckets."""
        return [prefix]

    def address_of(self, key: bytes) -> Address:
        return None

    def split(self, keys: Sequence[bytes]) -> Iterable[Sequence[int]]:
        """Group the positions of the keys that one script call can take together."""
        return [range(len(keys))]

    def redirect(self, error: bytes) -> Address:
        raise ConnectionError("the server is part of a cluster; use redis+cluster://")

    def connect(self, address: Address) -> Any:
        return self._connect(self._options(address))

    def _options(self, address: Address) -> Options:
        where = {"host": address[0], "port": address[1]} if address else {}
        return self._deployment.options | where

    def _connect(self, options: Options) -> Any:
        connection = new_connection(options, self._timeout)
        with using_openssl() if options.get("ssl") else nullcontext():
            connection.connect()
        return connection

    def _ask_any(self, servers: list[Options], ask: Callable[[Any], T]) -> T:
        """Return the first server's answer. One that fails moves to the end of ``servers``."""
        for attempts_left in reversed(range(len(servers))):
            options = servers[0]
            try:
                connection = self._connect(options)
                try:
                    return ask(connection)
                finally:
                    connection.disconnect()
            except (RedisError, OSError):
                servers[:] = [*(each for each in servers if each is not options), options]
                if not attempts_left:
                    raise
        raise ConnectionError("no server is known")


class Sentinel(Topology):
    def __init__(self, deployment: Deployment, timeout: float) -> None:
        super().__init__(deployment, timeout)
        self._sentinels = list(deployment.sentinels)
        self._primary: Address = None

    def discover(self) -> set[Address]:
        try:
            self._primary = self._ask_any(self._sentinels, self._ask_for_primary)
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

    def _ask_for_primary(self, connection: Any) -> Address:
        service = self._deployment.service
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if not (found := connection.read_response()):
            raise ConnectionError(f"the sentinels know no service called {service!r}")
        return found[0].decode(), int(found[1])


class Cluster(Topology):
    def __init__(self, deployment: Deployment, timeout: float) -> None:
        super().__init__(deployment, timeout)
        self._nodes = [self._options(seed) for seed in deployment.seeds]
        self._owners: list[Address] = [None] * REDIS_CLUSTER_HASH_SLOTS

    def discover(self) -> set[Address]:
        owners, members = self._ask_any(self._nodes, self._ask_for_slots)
        self._owners = owners
        # The seeds may all be replaced one day.
        wanted = [self._options(address) for address in {*self._deployment.seeds, *members}]
        self._nodes = [each for each in self._nodes if each in wanted]
        self._nodes += [each for each in wanted if each not in self._nodes]
        return set(owners)

    def address_of(self, key: bytes) -> Address:
        return self._owners[key_slot(key)]

    def key_on_each(self, prefix: bytes) -> Iterable[bytes]:
        servers, keys = len(set(self._owners)), {}
        for number in range(10 * REDIS_CLUSTER_HASH_SLOTS):  # enough to hit every slot
            key = b"%b%d" % (prefix, number)
            keys[self.address_of(key)] = key
            if len(keys) == servers:
                break
        return keys.values()

    def split(self, keys: Sequence[bytes]) -> Iterable[Sequence[int]]:
        groups: dict[int, list[int]] = {}
        for position, key in enumerate(keys):
            groups.setdefault(key_slot(key), []).append(position)
        return groups.values()

    def redirect(self, error: bytes) -> Address:
        kind, slot, target = error.decode().split()
        host, _, port = target.rpartition(":")
        owner = self._owners[int(slot)]
        address = self._address(host or (owner[0] if owner else ""), int(port))
        if kind == "-MOVED":
            self._owners[int(slot)] = address
        return address

    def _address(self, host: str, port: int) -> tuple[str, int]:
        remap = self._deployment.remap
        return remap((host, port)) if remap else (host, port)

    def _ask_for_slots(self, connection: Any) -> tuple[list[Address], set[tuple[str, int]]]:
        connection.send_command("CLUSTER", "SLOTS")
        owners: list[Address] = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = set()
        for first, last, *nodes in connection.read_response():
            found = [self._address((n[0] or b"").decode() or connection.host, n[1]) for n in nodes]
            owners[first : last + 1] = [found[0]] * (last + 1 - first)
            members.update(found)
        if None in owners:
            raise ConnectionError("some of the cluster's slots have no server")
        return owners, members


def topology_of(deployment: Deployment, timeout: float) -> Topology:
    kind = Sentinel if deployment.sentinels else Cluster if deployment.seeds else Topology
    return kind(deployment, timeout)
