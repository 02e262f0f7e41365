"""Blocking script calls, for background work and the command. It starts no thread."""

from collections.abc import Sequence

from redis.exceptions import RedisError

from pyguard._redis.settings import Deployment
from pyguard._redis.topology import Address, topology_of
from pyguard._redis.wire import Call, CallError, Script, Wire, is_redirected

FAILURES = (RedisError, OSError, CallError)


class Client:
    """It connects on first use, and again after a failure. ``timeout`` is for each step."""

    def __init__(self, deployment: Deployment, timeout: float) -> None:
        self.topology = topology_of(deployment, timeout)
        self._timeout = timeout
        self._wires: dict[Address, Wire] = {}

    def run(self, script: Script, keys: Sequence[bytes], arguments: Sequence[bytes]) -> bytes:
        """Run a script that returns one string or integer. Raises one of ``FAILURES``."""
        return self.send(script.call(keys, arguments))

    def send(self, call: Call) -> bytes:
        try:
            return self._send(call)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        wires, self._wires = self._wires, {}
        for wire in wires.values():
            wire.socket.close()

    def _send(self, call: Call) -> bytes:
        if any(map(_is_closed, self._wires.values())):  # servers close idle connections
            self.close()
        if not self._wires:
            self.topology.discover()
        address = self.topology.address_of(call.key)
        while True:
            if address not in self._wires:
                self._wires[address] = Wire(self.topology.connect(address))
            reply = self._wires[address].exchange([call], self._timeout)[call]
            if isinstance(reply, bytes):
                return reply
            if not is_redirected(call, reply):
                raise reply
            address = self.topology.redirect(str(reply), address)


def _is_closed(wire: Wire) -> bool:
    try:
        return wire.read()  # a server that speaks unasked is about to close it
    except OSError:
        return True
