"""Drains a refused request's body, so that the client gets its answer, within time limits.

Closing a socket with unread data in it sends a reset, which can destroy the answer before the
client has read it. Servers either do that, or wait for seconds on a client that is slow.
"""

import _socket
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import Any

from pyguard._native.overload.queueing import descriptor_of
from pyguard._runtime.waiting import in_greenlet
from pyguard.middleware._core.answers import has_body
from pyguard.middleware._core.errors import Raw

MAX_BYTES = 8 << 20
_MAX_SECONDS = 0.25  # so that a slow upload cannot hold a worker that has refused it
_MAX_ASYNC_SECONDS = 2
_SERVER_DISCARDS = 65536  # gunicorn's keep-alive workers discard this much themselves
_LAST_CHUNK = b"0\r\n\r\n"
_PAUSE = 0.002
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _Body(list[bytes]):
    close: Callable[[], None]


def refusal_body(environ: Raw, body: bytes) -> list[bytes]:
    close = after_refusal(environ, is_empty=not body)
    if close is None:
        return [body]
    chunks = _Body([body])
    chunks.close = close
    return chunks


def after_refusal(environ: Raw, *, is_empty: bool) -> Callable[[], None] | None:
    """The callable that drains the body when the server closes the response, if one is needed."""
    connection = environ.get("gunicorn.socket")
    if connection is None and "uwsgi.version" not in environ:
        return None  # granian shows no socket, and a read of its input can stall the worker
    if hasattr(connection, "cipher") or environ.get("SERVER_PROTOCOL", "")[:6] != "HTTP/1":
        return None  # the bytes on the socket are not this request's own
    if has_body(environ):
        # uWSGI holds the headers back until there is some body, or until after this call.
        return partial(_drain, environ, is_sent=connection is not None or not is_empty)
    if connection is not None and not _keeps_alive(environ):
        # gunicorn would wait for the client to hang up: a round trip, or two seconds.
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RD)
    return None


def _keeps_alive(environ: Raw) -> bool:
    if "gunicorn.socket" not in environ or not environ.get("wsgi.multithread"):
        return False
    header = environ.get("HTTP_CONNECTION", "").lower()
    return "close" not in header and (environ["SERVER_PROTOCOL"] != "HTTP/1.0" or "keep-" in header)


def _progress(environ: Raw) -> tuple[int | None, bytes]:
    """The count of unread body bytes (None if chunked), and those in the server's buffer.

    Only gunicorn exposes these. Too high a count means waiting for the client to hang up.
    """
    reader = getattr(environ.get("wsgi.input"), "reader", None)
    try:
        held = reader.unreader.buf.getvalue()  # type: ignore[union-attr]
    except AttributeError:
        held = b""
    if "HTTP_TRANSFER_ENCODING" in environ:
        return None, held
    length: Any = getattr(reader, "length", environ["CONTENT_LENGTH"])
    try:
        return int(length), held
    except ValueError:
        return None, held


def _drain(environ: Raw, *, is_sent: bool) -> None:
    unread, held = _progress(environ)
    deadline = time.monotonic() + (_MAX_ASYNC_SECONDS if in_greenlet() else _MAX_SECONDS)
    with suppress(OSError), _duplicate(descriptor_of(environ)) as connection:
        is_small = unread is not None and unread <= _SERVER_DISCARDS
        if _keeps_alive(environ) and (
            _arrives(connection, (unread or 0) - len(held), deadline)
            if is_small
            else unread is None and held.endswith(_LAST_CHUNK)
        ):
            return
        if is_sent:
            connection.shutdown(socket.SHUT_WR)
        try:
            _discard(connection, unread, held, deadline)
        finally:
            # Leave the server nothing to wait for or to parse: it could mistake the rest of the
            # body for a new request.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            while is_sent and _receive(connection):
                # It is still sending. Linux would leave it to stall for a minute on a full window.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


def _duplicate(fd: int) -> "closing[_socket.socket]":
    """A duplicate of the socket, for us to close. It is raw, since gevent's ``recv`` waits."""
    # With a default time-out set, a new socket would otherwise make the original non-blocking.
    blocks = os.get_blocking(fd)
    connection = _socket.socket(fileno=os.dup(fd))
    connection.setblocking(blocks)
    return closing(connection)


def _receive(connection: _socket.socket, flags: int = 0) -> bytes | None:
    """Read without blocking. Returns None if no data has come yet, and b"" at the end."""
    try:
        return connection.recv(1 << 17, flags | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None


def _arrives(connection: _socket.socket, size: int, deadline: float) -> bool:
    """Wait for ``size`` bytes but leave them to the server, so the connection stays usable."""
    sleep = import_module("gevent").sleep if in_greenlet() else time.sleep
    while size > 0 and len((data := _receive(connection, socket.MSG_PEEK)) or b"") < size:
        if data == b"" or time.monotonic() >= deadline:
            return False
        sleep(_PAUSE)
    return True


def _discard(connection: _socket.socket, size: int | None, held: bytes, deadline: float) -> None:
    """Read until the body ends, the client hangs up, or the time or size limit is reached."""
    poll = import_module("gevent.select").poll() if in_greenlet() else select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    most = MAX_BYTES + _SERVER_DISCARDS  # room for the framing of chunks
    left, tail = (most if size is None else min(size, most)) - len(held), held
    while left > 0 and not (size is None and tail.endswith(_LAST_CHUNK)):
        seconds = deadline - time.monotonic()
        if seconds <= 0 or not poll.poll(seconds * 1000) or not (data := _receive(connection)):
            return
        left -= len(data)
        tail = tail[-len(_LAST_CHUNK) :] + data[-len(_LAST_CHUNK) :]
