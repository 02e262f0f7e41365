"""How long a request waited before it reached us, in nanoseconds; NEVER if a source cannot say."""

from libc.stdint cimport uint32_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from ..base.clock cimport MILLISECOND, NEVER
from ..base.platform cimport since_data
from ..http.request cimport HeaderName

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


cdef uint64_t socket_age(Request request) except? 0:
    """Since the latest byte came, so a slow upload or an idle connection does not count."""
    cdef int fd = request.fd if request.asgi else descriptor_of(request.fields)
    cdef uint32_t milliseconds = 0
    return milliseconds * MILLISECOND if fd >= 0 and since_data(fd, &milliseconds) else NEVER


cdef uint64_t header_age(Request request) except? 0:
    """By X-Request-Start: seconds with decimals, or milli-, micro- or nanoseconds."""
    cdef str text = request.header(REQUEST_START, ",")
    cdef double stamp, age
    cdef timespec now
    if text is None or request.has_read_body:
        return NEVER
    if not request.is_from_proxy():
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


cdef str proxy_of(Request request):
    """The peer that sent it, as the server names it."""
    if request.is_peer_replaced():
        return ""
    if request.asgi:
        return str((request.fields.get("client") or ("",))[0])
    return str(request.fields.get("werkzeug.proxy_fix.orig", request.fields).get("REMOTE_ADDR"))
