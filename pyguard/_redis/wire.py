"""Script calls, pipelined on one connection that never blocks.

redis-py makes the connection, with its TLS and its login. Its clients would hold a connection for
each call in flight, and bound each read but not the call; so calls go on its socket from here.
Our scripts reply with one string, which leaves little to parse.
"""

import hashlib
import select
import ssl
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_EITHER = select.POLLIN | select.POLLOUT
_LONGEST_REPLY = 16 << 20
_MAX_REDIRECTS = 5
_LAST_WAIT = 0.05  # seconds past a deadline, in case it was this machine that stood still
_BULK, _ERROR, _LINES = ord("$"), ord("-"), b"+:"
# Errors that Redis gives before a script has written anything.
_NOT_RUN = frozenset(
    "ASK BUSY CLUSTERDOWN CROSSSLOT LOADING MASTERDOWN MISCONF MOVED NOAUTH NOPERM NOREPLICAS "  # noqa: SIM905
    "NOSCRIPT OOM READONLY TRYAGAIN".split()
)


class CallError(Exception):
    """Why a call has no reply."""

    def __init__(self, message: str, *, may_have_run: bool) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run


class ServerError(CallError):
    """Redis's own error reply."""

    def __init__(self, message: str) -> None:
        self.code = message.partition(" ")[0]
        super().__init__(message, may_have_run=self.code not in _NOT_RUN)

    @property
    def is_redirect(self) -> bool:
        return self.code in ("MOVED", "ASK")


class WrongReply(ServerError):
    def __init__(self) -> None:
        super().__init__("its reply is not the script's")


NOT_SENT = CallError("the call was not sent", may_have_run=False)
LOST = CallError("the connection ended", may_have_run=True)
Reply = bytes | CallError
Wake = Callable[[], object]  # tells whoever waits for a call that it has ended


def _pack(*words: bytes) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])


class Script:
    def __init__(self, package: str, name: str) -> None:
        self.source = resources.files(package).joinpath(name).read_bytes()
        sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        self.by_source, self.by_sha = _pack(b"EVAL", self.source), _pack(b"EVALSHA", sha)

    def call(
        self,
        keys: Sequence[bytes],
        arguments: Sequence[bytes],
        done: Callable[[Reply], object] = lambda _: None,
    ) -> "Call":
        words = [b"%d" % len(keys), *keys, *arguments]
        return Call(self, keys[0], len(words), _pack(*words), done)


BUCKET = Script("pyguard._redis", "bucket.lua")
HOSTS = Script("pyguard._redis", "hosts.lua")


@dataclass(slots=True, eq=False)
class Call:
    """One script invocation. ``done`` is called once, with the reply or the reason for none."""

    script: Script
    key: bytes  # which decides its server
    words: int
    packed: bytes  # the words that follow the script
    done: Callable[[Reply], object] = lambda _: None
    sent_at: float = 0  # its timeout runs from here: a busy process's own delays are not Redis's
    is_pending: bool = False  # on some connection
    attempts: int = 0
    asking: bool = False  # it follows an ASK, to a server that does not own the slot yet


class Wire:
    """One connection and its calls in flight. Not thread-safe: the link holds a lock."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection  # it closes its socket when it is collected
        self.socket = connection._sock
        self.socket.setblocking(False)
        self.pending: deque[Call] = deque()
        self._loaded: set[Script] = set()  # the scripts whose source has been sent
        self._unsent, self._unread = bytearray(), bytearray()
        self._has_asked = False  # the next reply is to an ASKING
        self._descriptor, self._poll = self.socket.fileno(), select.poll()

    def send(self, call: Call) -> None:
        """Write a call, or buffer it. If this raises ``OSError``, the call has not been sent."""
        # A script's first call carries its source, which costs no round trip.
        script = call.script
        has_script = script in self._loaded and not call.attempts
        how = script.by_sha if has_script else script.by_source
        data = b"*%d\r\n%b%b" % (call.words + 2, how, call.packed)
        if call.asking:
            data = b"*1\r\n" + _pack(b"ASKING") + data
        if (sent := 0 if self._unsent else self._write(data)) < len(data):
            self._unsent += data[sent:]
        self._loaded.add(script)
        self.pending.append(call)
        call.is_pending, call.sent_at = True, time.monotonic()

    def wait(self, seconds: float) -> None:
        """Sleep until ``read`` has something to do. One thread at a time may."""
        self._poll.register(self._descriptor, _EITHER if self._unsent else select.POLLIN)
        self._poll.poll(seconds * 1000)

    def read(self) -> bool:
        """Write what is buffered, and read. Return whether anything had arrived."""
        while self._unsent and (sent := self._write(self._unsent)):
            del self._unsent[:sent]
        try:
            # More than a TLS record, so that none of one is left where poll cannot see it.
            data: bytes = self.socket.checked().recv(65536)
        except _WOULD_BLOCK:
            return False
        if not data:
            raise ConnectionResetError("the server closed the connection")
        self._unread += data
        return True

    def next_answer(self) -> tuple[Call, Reply] | None:
        """The oldest call and its reply, if that has been read. The others stay ``pending``."""
        while self._unread and (reply := self._next_reply()) is not None:
            if self.pending[0].asking and not self._has_asked:
                self._has_asked = True
                continue
            call = self.pending.popleft()
            call.is_pending = self._has_asked = False
            return call, reply
        return None

    def exchange(self, calls: Sequence[Call], seconds: float) -> dict[Call, Reply]:
        """Send calls on an unused wire, and block for their replies. Raises ``OSError``."""
        replies: dict[Call, Reply] = {}
        self.socket.own()
        for call in calls:
            self.send(call)
        deadline = time.monotonic() + seconds  # among busy threads, sending alone can take longer
        while self.pending:
            self.wait(max(left := deadline - time.monotonic(), _LAST_WAIT))
            self.socket.own()
            if not self.read() and left <= 0:
                raise TimeoutError(f"no answer within {seconds:g} s")
            for call, reply in iter(self.next_answer, None):
                replies[call] = reply
                if needs_source(call, reply):
                    self.send(call)
        return replies

    def _write(self, data: bytes | bytearray) -> int:
        try:
            sent: int = self.socket.checked().send(data)
        except _WOULD_BLOCK:  # gevent's TLS socket returns 0 instead
            return 0
        return sent

    def _next_reply(self) -> Reply | None:
        unread = self._unread
        end, kind = unread.find(b"\r\n"), unread[0]
        reply: Reply
        if not self.pending or len(unread) > _LONGEST_REPLY + 65536 * 2:
            raise ConnectionError(f"the server said {bytes(unread[:100])!r} unasked")
        if end < 0:
            return None
        if kind == _BULK and end < 10 and (size := unread[1:end]).isdigit():
            start, end = end + 2, end + 2 + int(size)
            if len(unread) < end + 2:
                return None
            reply = bytes(unread[start:end])
        elif kind == _ERROR:
            reply = ServerError(unread[1 : min(end, 300)].decode("ascii", "replace"))
        elif kind in _LINES:
            reply = bytes(unread[1:end])
        else:
            raise ConnectionError(f"the server's reply {bytes(unread[:100])!r} is not a script's")
        del unread[: end + 2]
        return reply


def is_redirected(call: Call, reply: Reply) -> bool:
    """Whether to send a call to the server that the reply names. It counts the attempt."""
    if isinstance(reply, ServerError) and reply.is_redirect and call.attempts < _MAX_REDIRECTS:
        call.attempts, call.asking = call.attempts + 1, reply.code == "ASK"
        return True
    return False


def needs_source(call: Call, reply: Reply) -> bool:
    """Whether to send a call again, because the server lacked its script. It counts the attempt."""
    if isinstance(reply, ServerError) and reply.code == "NOSCRIPT" and not call.attempts:
        call.attempts += 1
        return True
    return False
