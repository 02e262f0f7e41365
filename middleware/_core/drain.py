"""Has a refused WSGI request's body drained, so that the client gets its answer.

Closing a socket with unread data in it sends a reset, which can destroy the answer before the
client has read it. Servers either do that, or have the worker wait for seconds on a slow client.
So the connection goes to the thread in ``linger``, and the worker never waits.
"""

import fcntl
import os
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyguard._native.adapters import linger
from pyguard._native.overload.queueing import descriptor_of
from pyguard.middleware._core.answers import HeaderList, has_body
from pyguard.middleware._core.errors import Raw

MAX_BYTES = 8 << 20
_MAX_SECONDS = 10.0
_QUIET_SECONDS = 1.0  # without input, after which an upload is taken to have ended
_FRAMING = 1 << 18  # room for the bytes that chunks and TLS add to a body
_SMALL = 65536  # the largest body that a worker reads, to keep the connection
_LAST_CHUNK = b"0\r\n\r\n"
_ARRANGED = "pyguard.drains"  # a key of the environ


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
    """Arrange the drain before the headers go out. Returns what the body's ``close`` must call."""
    environ[_ARRANGED] = True
    if "gunicorn.socket" in environ:
        # An HTTP/2 connection carries other requests too.
        return _on_gunicorn(environ) if environ.get("SERVER_PROTOCOL", "")[:6] == "HTTP/1" else None
    if "uwsgi.version" not in environ or not has_body(environ):
        return None  # waitress has read the body, and granian shows no socket
    if _has_uwsgi_router():  # which cuts the client off as soon as it sees the end of the stream
        drain_after_close(descriptor_of(environ), _QUIET_SECONDS)
    elif is_empty:  # uWSGI sends the headers of an empty response only after its ``close``
        drain_after_close(descriptor_of(environ))
    else:
        return partial(_end_on_uwsgi, environ, _identity(descriptor_of(environ)))
    return None


def drain_behind_app(environ: Raw, headers: HeaderList) -> None:
    """Arrange the drain for a refusal that the app answers, and whose ``close`` is not ours."""
    names = (name.lower() for name, _ in headers)
    if "uwsgi.version" in environ and has_body(environ) and "connection" not in names:
        headers.append(("Connection", "close"))  # or the client's next request would be discarded
    if _ARRANGED not in environ:
        after_refusal(environ, is_empty=True)  # for which no call is needed


def drain_after_close(fd: int, quiet: float = 0) -> None:
    """Drain a connection once the server has closed it. The server must not wait before that."""
    linger.outlive(fd, _MAX_SECONDS, MAX_BYTES + _FRAMING, quiet)


def _take_over(environ: Raw) -> None:
    linger.take_over(descriptor_of(environ), _MAX_SECONDS, MAX_BYTES + _FRAMING)


def _identity(fd: int) -> tuple[int, int] | None:
    with suppress(OSError):
        return fd, os.fstat(fd).st_ino
    return None


def _end_on_uwsgi(environ: Raw, refused: tuple[int, int] | None) -> None:
    """uWSGI names only the current connection, and outer middleware may close a body late."""
    if _identity(descriptor_of(environ)) == refused:
        _take_over(environ)


def _has_uwsgi_router() -> bool:
    options = getattr(sys.modules.get("uwsgi"), "opt", ())
    return any(name in options for name in ("http", "https", "https2"))


def _on_gunicorn(environ: Raw) -> Callable[[], None] | None:
    response = _response_of(environ)
    closes = response is not None and (response.must_close or response.req.should_close())
    if not has_body(environ):
        if closes:  # gunicorn would wait for the client to hang up: a round trip, or two seconds
            linger.stop_reading(descriptor_of(environ))
        return None
    keeps = not closes and _has_arrived(environ)
    drain = partial(_read_or_take_over if keeps else _take_over, environ)
    if response is None:
        return drain
    if not keeps:
        response.force_close()
    end = response.close

    def end_and_drain() -> None:
        vars(response).pop("close", None)  # a reference cycle
        end()
        drain()

    # Only gunicorn knows when the answer is written: outer middleware may close ours and buffer it.
    response.close = end_and_drain
    return None


def _response_of(environ: Raw) -> Any:
    """gunicorn's response, or None in a version without early hints.

    It drops an app's ``Connection`` header, and middleware hides its ``start_response``.
    """
    for cell in getattr(environ.get("wsgi.early_hints"), "__closure__", None) or ():
        if hasattr(found := cell.cell_contents, "force_close") and hasattr(found, "req"):
            return found
    return None


def _has_arrived(environ: Raw) -> bool:
    """Whether the rest of the body is small, and seems to be here. It consumes none of it."""
    connection = environ["gunicorn.socket"]
    with suppress(AttributeError, OSError):  # such as when middleware has replaced the input
        reader = environ["wsgi.input"].reader
        if "HTTP_TRANSFER_ENCODING" in environ:
            return bool(reader.req.unreader.buf.getvalue().endswith(_LAST_CHUNK))
        size = len(reader.unreader.buf.getvalue())
        size += connection.pending() if hasattr(connection, "pending") else 0  # decrypted
        size += int.from_bytes(fcntl.ioctl(connection, termios.FIONREAD, bytes(4)), sys.byteorder)
        return bool(reader.length <= min(size, _SMALL))
    return False


def _read_or_take_over(environ: Raw) -> None:
    """Read a body that seems to be here, without waiting: TLS or a chunk's data can deceive."""
    connection = environ["gunicorn.socket"]
    timeout, is_read = connection.gettimeout(), False
    with suppress(Exception):  # gunicorn has errors of its own for a malformed body
        connection.settimeout(0)
        try:
            environ["wsgi.input"].read(_SMALL)
            is_read = not environ["wsgi.input"].read(1)
        finally:
            connection.settimeout(timeout)
    if not is_read:
        _take_over(environ)
