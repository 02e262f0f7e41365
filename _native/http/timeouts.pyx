"""Reads how long a request's client will wait, from its headers."""

from ..base.clock cimport MILLISECOND, NEVER
from .lines cimport header_lines, name_size
from .request cimport HeaderName

TIMEOUT_HEADER = "X-Request-Timeout-Ms"
cdef HeaderName OURS = HeaderName(TIMEOUT_HEADER)
cdef HeaderName ENVOYS = HeaderName("X-Envoy-Expected-Rq-Timeout-Ms")
cdef double LONGEST = 86_400_000  # milliseconds


cdef bint _may_have_one(Request request) except -1:
    """One pass over an ASGI request's headers, which looks only at the lengths of their names."""
    cdef Py_ssize_t size
    if not request.asgi:
        return OURS.wsgi in request.fields or ENVOYS.wsgi in request.fields
    for line in header_lines(request.fields):
        size = name_size(line)
        if size == len(OURS.asgi) or size == len(ENVOYS.asgi):
            return True
    return False


cdef uint64_t _soonest(str text, double least) except? 0:
    cdef uint64_t soonest = NEVER
    cdef double milliseconds
    cdef str value
    for value in () if text is None or len(text) > 100 else text.split(","):
        value = value.strip()
        if value.isascii() and value.replace(".", "", 1).isdigit():
            milliseconds = float(value)
            if least <= milliseconds <= LONGEST:
                soonest = min(soonest, <uint64_t>(milliseconds * MILLISECOND))
    return soonest


cdef uint64_t asked_timeout(Request request) except? 0:
    """Nanoseconds, or NEVER if no header has a number in range. To Envoy, 0 means no time-out."""
    if not _may_have_one(request):
        return NEVER
    return min(_soonest(request.header(OURS, ","), 0), _soonest(request.header(ENVOYS, ","), 1))
