"""Script calls, pipelined on one connection that never blocks.

redis-py makes the connection, with its TLS and its login. Its clients would hold a connection for
each call in flight, and bound each read but not the call; so calls go on its socket from here.
Our scripts reply in one line, which leaves nothing to parse.
"""

import hashlib
import math
import ssl
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LONGEST_LINE = 1 << 20


class Script:
    def __init__(self, name: str) -> None:
        self.source = resources.files("pyguard._redis").joinpath(name).read_bytes()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


BUCKET = Script("bucket.lua")
HOSTS = Script("hosts.lua")
PROBE = Script("probe.lua")


@dataclass(slots=True, eq=False)
class Call:
    """One script invocation. ``done`` gets the reply, or ``None`` if there will be none.

    Its ``timeout`` runs from when it is written: a busy process's own delays are not Redis's.
    """

    script: Script
    keys: Sequence[bytes]
    arguments: Sequence[bytes]
    done: Callable[[bytes | None], object]
    timeout: float
    deadline: float = math.inf
    redirects: int = 0
    asking: bool = False  # it follows an ASK, to a server that does not own the slot yet


def _pack(*words: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words]))


class Wire:
    """One connection and its calls in flight. Not thread-safe: the link holds a lock."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection  # it closes its socket when it is collected
        self.socket = connection._sock
        self.socket.setblocking(False)
        self.pending: deque[Call | None] = deque()
        self.loaded: set[Script] = set()  # the scripts whose source has been sent
        self._unsent = bytearray()
        self._unread = b""

    def send(self, call: Call) -> None:
        # A script's first call carries its source, which costs no round trip.
        script = call.script
        how = (b"EVALSHA", script.sha) if script in self.loaded else (b"EVAL", script.source)
        data = _pack(*how, b"%d" % len(call.keys), *call.keys, *call.arguments)
        self.loaded.add(script)
        self.pending += (None, call) if call.asking else (call,)
        self._unsent += _pack(b"ASKING") + data if call.asking else data
        self.flush()
        call.deadline = min(call.deadline, time.monotonic() + call.timeout)

    def flush(self) -> None:
        try:
            # Where others would raise, gevent's TLS socket returns 0.
            while self._unsent and (sent := self.socket.send(self._unsent)):
                del self._unsent[:sent]
        except _WOULD_BLOCK:
            pass

    def receive(self) -> list[bytes]:
        """Return the lines that have arrived: the replies to ``pending``, in order."""
        try:
            # More than a TLS record, so that none of one is left where poll cannot see it.
            data: bytes = self.socket.recv(65536)
        except _WOULD_BLOCK:
            return []
        if not data:
            raise ConnectionResetError("the server closed the connection")
        *lines, self._unread = (self._unread + data).split(b"\r\n")
        if len(lines) > len(self.pending) or len(self._unread) > _LONGEST_LINE:
            raise ConnectionError(f"the server said {data[:100]!r} unasked")
        return lines
