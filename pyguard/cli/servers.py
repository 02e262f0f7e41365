"""The command's calls to Redis. They do not register it as a host."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from click import ClickException
from redis.exceptions import RedisError

from pyguard._native.gate.peek import Peek
from pyguard._redis.settings import Deployment, parse_deployment
from pyguard._redis.topology import Address, topology_of
from pyguard._redis.wire import BUCKET, PROBE
from pyguard._state.logins import with_login
from pyguard._state.manifest import CODE
from pyguard.config.environment import from_environment
from pyguard.config.errors import read

_TIMEOUT_SECONDS = 3


def _options(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: bytes.fromhex(value["hex"]) if isinstance(value, dict) else value
        for name, value in options.items()
    }


def deployment_of(manifest: dict[str, Any], url: str | None) -> Deployment:
    given = with_login(manifest["redis"], manifest.get("logins", []))
    logins = [given["options"], *given["sentinels"]]
    if not url and (given["remap"] or any(CODE in each.values() for each in logins)):
        url = from_environment().get("redis")
        if not url:
            raise ClickException(
                "the guard's Redis login is in the app's code, or in workers that this user "
                "and container cannot see running; give --redis URL, or set PYGUARD_REDIS"
            )
    if url:
        return read("option", "redis", url, parse_deployment)
    options, *sentinels = map(_options, logins)
    seeds = tuple((host, port) for host, port in given["seeds"])
    return Deployment(options, tuple(sentinels), given["service"], seeds)


class Redis:
    """Blocking connections to the primaries of a deployment."""

    def __init__(self, deployment: Deployment) -> None:
        self._topology = topology_of(deployment, _TIMEOUT_SECONDS)
        self._primaries = self._topology.discover()
        self._connections: dict[Address, Any] = {}

    def probe(self, prefix: bytes) -> None:
        """Raise unless every primary runs scripts and accepts writes."""
        for key in self._topology.key_on_each(prefix + b"probe"):
            self._call_owner(key, "EVAL", PROBE.source, 1, key)

    def look(self, peek: Peek) -> None:
        """Read the fleet's buckets into ``peek``, spending nothing."""
        if script_call := peek.script_call():
            replies = [
                self._call_owner(key, "EVAL", BUCKET.source, 1, key, script_call.operation, shape)
                for key, shape in zip(script_call.keys, script_call.descriptions, strict=True)
            ]
            if not peek.answer(script_call, b" ".join(replies)):
                raise RedisError("its reply is not the script's")

    def delete(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._call_owner(key, "DEL", key)

    def delete_all(self, prefix: bytes) -> None:
        for address in self._primaries:
            connection, cursor = self._connection(address), None
            while cursor != b"0":
                connection.send_command("SCAN", cursor or 0, "MATCH", prefix + b"*", "COUNT", 1000)
                cursor, keys = connection.read_response()
                if keys:  # one command each, since a cluster takes only one slot in a command
                    commands = [("DEL", key) for key in keys]
                    connection.send_packed_command(connection.pack_commands(commands))
                    for _ in keys:
                        connection.read_response()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.disconnect()

    def _connection(self, address: Address) -> Any:
        if address not in self._connections:
            self._connections[address] = self._topology.connect(address)
        return self._connections[address]

    def _call_owner(self, key: bytes, *words: object) -> Any:
        connection = self._connection(self._topology.address_of(key))
        connection.send_command(*words)
        return connection.read_response()


@contextmanager
def reach_redis(deployment: Deployment) -> Iterator[Redis]:
    try:
        with closing(Redis(deployment)) as redis:
            yield redis
    except (RedisError, OSError) as error:
        raise ClickException(f"Redis failed: {deployment.describe(error)}") from None
