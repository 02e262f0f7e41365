cimport cython
from libc.stdint cimport uint64_t

from ..shm.host cimport Attachment
from ..http.request cimport Request
from .demand cimport Priority
from .skew cimport Skew


@cython.final
cdef class Shedder:
    cdef Attachment attachment
    cdef uint64_t max_wait
    cdef object warn
    cdef Skew skew
    cdef uint64_t last_seen, last_empty, standing_until

    cdef uint64_t age_of(self, Request request, uint64_t max_wait) except? 0
    cdef bint sheds(self, Request request, Priority priority, uint64_t max_wait) except -1
