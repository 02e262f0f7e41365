"""The command's calls to Redis. They do not register it as a host."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from timeit import repeat
from typing import Any

from click import ClickException
from redis.exceptions import ConnectionError, RedisError, ResponseError

from pyguard._native.gate.peek import Peek
from pyguard._redis import probe
from pyguard._redis.client import FAILURES, Client
from pyguard._redis.settings import Deployment, FixedHost, parse_deployment
from pyguard._redis.topology import Address
from pyguard._redis.wire import BUCKET, Call, Script, WrongReply
from pyguard._state.logins import with_login
from pyguard._state.manifest import CODE
from pyguard.config.environment import from_environment
from pyguard.config.errors import read

_TIMEOUT_SECONDS = 3
_DELETE = Script("pyguard._redis", "delete.lua")


def _options(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: bytes.fromhex(value["hex"]) if isinstance(value, dict) else value
        for name, value in options.items()
    }


def deployment_of(manifest: dict[str, Any], url: str | None) -> Deployment:
    given = with_login(manifest["redis"], manifest.get("logins", []))
    logins = [given["options"], *given["sentinels"]]
    if not url and (given["remap"] == CODE or any(CODE in each.values() for each in logins)):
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
    remap = given["remap"] and FixedHost(*given["remap"])
    return Deployment(options, tuple(sentinels), given["service"], seeds, remap)


def _scan(connection: Any, prefix: bytes) -> Iterator[list[bytes]]:
    """List keys, a page at a time. A proxy refuses that, or hangs up as twemproxy does."""
    cursor = None
    while cursor != b"0":
        connection.send_command("SCAN", cursor or 0, "MATCH", prefix + b"*", "COUNT", 1000)
        try:
            cursor, keys = connection.read_response()
        except (ConnectionError, ResponseError):
            if cursor is not None:
                raise
            raise ClickException(
                "this Redis does not list its keys (SCAN), as behind twemproxy, "
                "so give the KEY to reset"
            ) from None
        yield keys


class Redis:
    """What the command asks of the primaries of a deployment."""

    def __init__(self, deployment: Deployment) -> None:
        self._client = Client(deployment, _TIMEOUT_SECONDS)
        self._topology = self._client.topology

    def probe(self, prefix: bytes, timeout: float) -> None:
        """Raise unless every primary passes a worker's probe, and answers within ``timeout``."""
        self._primaries(prefix)
        took = min(repeat(lambda: self.delete([prefix + b"probe"]), repeat=4, number=1))
        if took > timeout:
            raise RedisError(f"it takes {took * 1000:.0f} ms to answer: over redis_timeout")

    def look(self, peek: Peek) -> None:
        """Read the fleet's buckets into ``peek``, spending nothing."""
        if script_call := peek.script_call():
            calls = [
                Call(BUCKET, script_call.key(i), 4, script_call.pack(i, 1))
                for i in range(script_call.size)
            ]
            if not peek.answer(script_call, b"".join(map(self._client.send, calls))):
                raise WrongReply

    def delete(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._client.run(_DELETE, [key], [])

    def delete_all(self, prefix: bytes) -> None:
        for address in self._primaries(prefix):
            connection = self._topology.connect(address)
            try:
                for keys in filter(None, _scan(connection, prefix)):
                    # One command each, since a cluster takes only one slot in a command.
                    commands = [("DEL", key) for key in keys]
                    connection.send_packed_command(connection.pack_commands(commands))
                    for _ in keys:
                        connection.read_response()
            finally:
                connection.disconnect()

    def close(self) -> None:
        self._client.close()

    def _primaries(self, prefix: bytes) -> set[Address]:
        """Probe every primary. A redirect may show that there are more."""
        probed: set[Address] = set()
        while addresses := (found := self._topology.discover()) - probed:
            for address in addresses:
                probe.connect(self._topology, address, prefix, _TIMEOUT_SECONDS).wire.socket.close()
            probed |= addresses
        if self._topology.has_redirected and not self._topology.knows_slots:
            raise RedisError("the cluster's primaries cannot be listed; allow CLUSTER SLOTS")
        return found


@contextmanager
def reach_redis(deployment: Deployment) -> Iterator[Redis]:
    try:
        with closing(Redis(deployment)) as redis:
            yield redis
    except FAILURES as error:
        raise ClickException(f"Redis failed: {deployment.describe(error)}") from None
