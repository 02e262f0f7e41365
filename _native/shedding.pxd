cimport cython
from libc.stdint cimport uint64_t

from .host cimport Attachment
from .request cimport Request


cdef enum Priority:
    LOW
    NORMAL
    HIGH
    UNSAID


@cython.final
cdef class Shedder:
    cdef Attachment attachment
    cdef readonly uint64_t max_wait
    cdef object warn
    cdef uint64_t last_seen, last_served, last_empty, standing_until
    cdef uint64_t skew, least_age, skew_since, skew_samples
    cdef bint knows_skew, has_served

    cdef uint64_t age_of(self, Request request) except? 0
    cdef uint64_t unskewed(self, uint64_t age) except? 0
    cdef bint sheds(self, Request request, Priority priority, uint64_t max_wait) except -1
