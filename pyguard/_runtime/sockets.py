"""Sockets that are safe in a process which closes all of its descriptors, as a daemon does.

The app's next files get the same numbers. So each use of a socket of ours first checks what its
descriptor is open on, and only this module ever closes one.
"""

import errno
import select
import socket
import ssl
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from pyguard._native.base.syscalls import identity
from pyguard._runtime.threads import at_last_exit

# With what each was open on. They are held here so that the collector never closes one.
_open: dict[Any, object] = {}


class OwnedSocket:
    """Stands in for a socket. Once that is lost, it acts as one that its peer has reset."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self._identity = _open[raw] = identity(raw.fileno())
        weakref.finalize(self, _close, raw).atexit = False

    @property
    def is_lost(self) -> bool:
        """Whether somebody else has closed it."""
        fd = self._raw.fileno()
        return bool(fd >= 0 and identity(fd) != self._identity)

    def fileno(self) -> int:
        """Only to wait on, which harms no other file."""
        return int(self._raw.fileno())

    def send(self, data: bytes | bytearray) -> int:
        return self._checked().send(data)

    def recv(self, size: int) -> bytes:
        return self._readable().recv(size)

    def recv_into(self, buffer: Any) -> int:
        return self._readable().recv_into(buffer)

    def close(self) -> None:
        _close(self._raw)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checked(), name)

    def _checked(self) -> socket.socket:
        raw: socket.socket = self._raw
        if identity(raw.fileno()) != self._identity:
            raise ConnectionResetError(errno.ECONNRESET, "this process has closed the socket")
        return raw

    def _readable(self) -> socket.socket:
        """A socket that blocks does its waiting here, so that the check comes after that."""
        seconds = self._raw.gettimeout()
        waits = seconds and not (hasattr(self._raw, "pending") and self._raw.pending())
        if waits and not wait_for([self], [], seconds)[0]:
            raise TimeoutError("timed out")
        return self._checked()


def connect(host: str, port: int, timeout: float | None) -> OwnedSocket:
    """Like ``socket.create_connection``, which would close a lost socket when it failed."""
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
    """The handshake is made in steps, each of which checks the descriptor."""
    seconds = plain.gettimeout()
    raw = context.wrap_socket(plain._checked(), server_hostname=name, do_handshake_on_connect=False)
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
    """Like ``select.select``, for any descriptor. An epoll would be one more of our own."""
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
    """Python closes the sockets that are left, perhaps before the app's files are flushed."""
    for raw, was in _open.copy().items():
        if identity(raw.fileno()) != was:
            _close(raw)


at_last_exit(_forget_lost)
