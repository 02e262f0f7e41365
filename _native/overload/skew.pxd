cimport cython
from libc.stdint cimport uint64_t

from ..shm.host cimport Attachment
from ..http.request cimport Request


@cython.final
cdef class Skew:
    cdef Attachment attachment
    cdef object warn
    cdef uint64_t common, least_age, since, samples, last_served
    cdef bint is_known, has_served
    cdef dict suspects

    cdef uint64_t true_age(self, Request request, uint64_t age, uint64_t max_wait) except? 0
    cdef void note_served(self, uint64_t now) noexcept
    cdef int end_window(self, uint64_t now) except -1
    cdef int watch(self, uint64_t proxy, uint64_t age, uint64_t margin) except -1
