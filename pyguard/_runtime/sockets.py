"""Sockets that are safe in a process which closes all of its descriptors, as a daemon does.

The app's next files reuse the descriptors' numbers. So each use of a socket first checks that its
descriptor still refers to it, and only this module ever closes one.

The check and the use are two system calls, and Python releases the GIL for the second. Another
thread can close and reuse the number between them. No lock helps, since the app takes none.

A greenlet goes on in a forked child, where it would take its parent's replies. So only the process
that opened a socket may use it.
"""

import errno
import os
import select
import socket
import ssl
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from pyguard._native.base.syscalls import identity
from pyguard._runtime.threads import at_last_exit

# Each open socket's identity. The strong reference keeps the garbage collector from closing it.
_open: dict[Any, object] = {}


class OwnedSocket:
    """A socket wrapper that raises ``ConnectionResetError`` once other code has closed it."""

    def __init__(self, raw: Any) -> None:
        self._raw, self._pid = raw, os.getpid()
        self._identity = _open[raw] = identity(raw.fileno())
        weakref.finalize(self, _close, raw).atexit = False

    @property
    def is_lost(self) -> bool:
        """Whether other code has closed the descriptor."""
        fd = self._raw.fileno()
        return bool(fd >= 0 and identity(fd) != self._identity)

    def fileno(self) -> int:
        """Return the descriptor unchecked. Use it only to poll, which harms no other file."""
        return int(self._raw.fileno())

    def send(self, data: bytes | bytearray) -> int:
        return self.own().send(data)

    def recv(self, size: int) -> bytes:
        return self._readable().recv(size)

    def recv_into(self, buffer: Any) -> int:
        return self._readable().recv_into(buffer)

    def close(self) -> None:
        _close(self._raw)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own(), name)

    def own(self) -> socket.socket:
        """Like ``checked``, and raise in a forked child."""
        if os.getpid() != self._pid:
            raise ConnectionResetError(errno.ECONNRESET, "the socket is another process's")
        return self.checked()

    def checked(self) -> socket.socket:
        """Return the socket itself, for one use that does not block."""
        raw: socket.socket = self._raw
        if identity(raw.fileno()) != self._identity:
            raise ConnectionResetError(errno.ECONNRESET, "this process has closed the socket")
        return raw

    def _readable(self) -> socket.socket:
        """Wait for data if the socket is blocking, and check the descriptor after the wait."""
        seconds = self._raw.gettimeout()
        waits = seconds and not (hasattr(self._raw, "pending") and self._raw.pending())
        if waits and not wait_for([self], [], seconds)[0]:
            raise TimeoutError("timed out")
        return self.own()


def connect(host: str, port: int, timeout: float | None) -> OwnedSocket:
    """Like ``socket.create_connection``, but a failure never closes a reused descriptor."""
    errors: list[OSError] = []
    for family, kind, protocol, _, address in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM):
        with suppress(OSError):  # if the machine lacks that family, the others' errors say more
            sock = OwnedSocket(socket.socket(family, kind, protocol))
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.settimeout(timeout)
                sock.connect(address)
                return sock
            except OSError as error:
                sock.close()
                errors.append(error)
    raise errors.pop() if errors else OSError("no socket can be opened")


def start_tls(plain: OwnedSocket, context: ssl.SSLContext, name: str) -> OwnedSocket:
    """Wrap a socket in TLS, checking the descriptor at each step of the handshake."""
    seconds = plain.gettimeout()
    raw = context.wrap_socket(plain.own(), server_hostname=name, do_handshake_on_connect=False)
    sock = OwnedSocket(raw)
    sock.setblocking(False)
    with ExitStack() as cleanup:
        cleanup.callback(sock.close)
        while True:
            try:
                sock.do_handshake()
                break
            except ssl.SSLWantReadError:
                ready = wait_for([sock], [], seconds)
            except ssl.SSLWantWriteError:
                ready = wait_for([], [sock], seconds)
            if not any(ready):
                raise TimeoutError("the TLS handshake timed out")
        cleanup.pop_all()
    sock.settimeout(seconds)
    return sock


def wait_for(
    readers: list[Any], writers: list[Any], seconds: float | None
) -> tuple[list[Any], list[Any]]:
    """Like ``select.select``, for descriptors of any number. Unlike epoll, it opens none."""
    poll = select.poll()
    for sockets, event in ((readers, select.POLLIN), (writers, select.POLLOUT)):
        for each in sockets:
            poll.register(each, event)
    ready = dict(poll.poll(None if seconds is None else seconds * 1000))
    return (
        [each for each in readers if each.fileno() in ready],
        [each for each in writers if each.fileno() in ready],
    )


def _close(raw: Any) -> None:
    if (was := _open.pop(raw, None)) is None or raw.fileno() < 0:
        return
    if identity(raw.fileno()) == was:
        raw.close()
    else:
        raw.detach()


def _forget_lost() -> None:
    """Detach lost sockets at exit, or Python might close an app's file before it is flushed."""
    for raw, was in _open.copy().items():
        if identity(raw.fileno()) != was:
            _close(raw)


at_last_exit(_forget_lost)
