from ..http.request cimport Request
from .delay cimport Signals


cdef int read_request(Request request, Signals* signals) except -1
