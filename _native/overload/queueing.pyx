"""Reads the signals of delay that a request brings: its socket's ages, and a proxy's stamp."""

from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from ..base.clock cimport NEVER
from ..http.request cimport HeaderName
from .sockets cimport read_ages

import sys


cdef HeaderName REQUEST_START = HeaderName("X-Request-Start")
cdef double OLDEST = 600  # seconds: no proxy waits this long, so an older stamp is junk


def descriptor_of(environ):
    """The descriptor of a WSGI request's connection, or -1."""
    connection = environ.get("gunicorn.socket")
    if connection is not None:
        return connection.fileno()
    uwsgi = sys.modules.get("uwsgi") if "uwsgi.version" in environ else None
    try:
        return -1 if uwsgi is None else uwsgi.connection_fd()
    except SystemError:  # not the request's own thread
        return -1


cdef int _descriptor_behind(receive) except -2:
    """The same under ASGI, if the server is uvicorn and nothing has wrapped its `receive`."""
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if not hasattr(transport, "get_extra_info"):
        return -1
    connection = transport.get_extra_info("socket")
    return -1 if connection is None else connection.fileno()


cdef bint _is_complete(Request request) except -1:
    """Whether nothing more was sent while it waited: no body, TLS handshake or other stream."""
    cdef dict fields = request.fields
    if request.asgi:
        is_plain = fields.get("scheme") == "http" and fields.get("http_version") in ("1.1", "1.0")
    else:
        is_plain = (fields.get("wsgi.url_scheme") == "http"
                    and fields.get("SERVER_PROTOCOL") in ("HTTP/1.1", "HTTP/1.0"))
    return is_plain and not request.has_body()


cdef uint64_t _stamp_age(Request request) except? 0:
    """By X-Request-Start: seconds with decimals, or milli-, micro- or nanoseconds."""
    cdef str text = request.header(REQUEST_START, ",")
    cdef double stamp, age
    cdef timespec now
    # With no `receive`, the framework has spent time reading the body already, as Django does.
    if (text is None or request.asgi and request._receive is None and request.has_body()
            or not request.is_from_proxy()):
        return NEVER
    text = text.rpartition(",")[2].strip().removeprefix("t=")
    if len(text) > 32 or not (text.isascii() and text.replace(".", "", 1).isdigit()):
        return NEVER
    stamp = float(text)
    if stamp < 1e11 and "." not in text:
        return NEVER  # whole seconds are too coarse to shed on
    while stamp >= 1e11:
        stamp /= 1000
    clock_gettime(CLOCK_REALTIME, &now)
    age = now.tv_sec - stamp + now.tv_nsec / 1e9
    return <uint64_t>(max(age, 0) * 1e9) if -0.002 <= age <= OLDEST else NEVER


cdef int read_request(Request request, Signals* signals) except -1:
    cdef int fd = _descriptor_behind(request._receive) if request.asgi else descriptor_of(
        request.fields)
    if fd >= 0 and read_ages(fd, &signals.last_byte, &signals.connection):
        signals.is_complete = _is_complete(request)
    signals.stamp = _stamp_age(request)
    return 0
