"""Reads away the body of a refused WSGI request.

Closing a socket with unread data in it sends a reset, which can destroy the answer before the
client has read it.
"""

import select
import socket
import time
from contextlib import suppress

from pyguard._native.queueing import descriptor_of
from pyguard.middleware._front import Raw
from pyguard.waiting import in_greenlet

MOST_BYTES = 8 << 20
_MOST_SECONDS = 0.25  # so that a slow upload cannot hold a worker that has refused it
_SERVERS_OWN = 65536  # gunicorn's keep-alive workers discard this much themselves


class Draining(list[bytes]):
    """A body that, once it is sent, waits for the client to finish and hang up."""

    def __init__(self, body: bytes, fd: int) -> None:
        super().__init__([body])
        self._fd = fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        with suppress(OSError), socket.socket(fileno=socket.dup(fd)) as connection:
            connection.shutdown(socket.SHUT_WR)
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            deadline, left = time.monotonic() + _MOST_SECONDS, MOST_BYTES + _SERVERS_OWN
            while left > 0 and (seconds := deadline - time.monotonic()) > 0:
                if not poll.poll(seconds * 1000) or not (data := connection.recv(1 << 18)):
                    return
                left -= len(data)


def refusal_body(environ: Raw, body: bytes) -> list[bytes]:
    length = str(environ.get("CONTENT_LENGTH") or "")
    size = int(length) if length.isdecimal() and len(length) < 20 else 0
    if "HTTP_TRANSFER_ENCODING" in environ:
        size = MOST_BYTES
    connection = environ.get("gunicorn.socket")
    keeps_alive = connection is not None and environ.get("wsgi.multithread")
    if (
        not (_SERVERS_OWN if keeps_alive else 0) < size <= MOST_BYTES
        or not body  # the server would have sent nothing yet
        or in_greenlet()  # gevent's worker reads it all
        or hasattr(connection, "cipher")
        or not str(environ.get("SERVER_PROTOCOL")).startswith("HTTP/1")
        or (fd := descriptor_of(environ)) < 0
    ):
        return [body]
    return Draining(body, fd)
