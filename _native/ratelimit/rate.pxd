cimport cython
from libc.stdint cimport uint64_t

from .bucket cimport Shape


cdef enum:
    RATES_PER_LIMIT = 8


cdef struct Window:
    uint64_t start, end  # nanoseconds since 1970
    uint64_t number


@cython.final
cdef class Calendar:
    cdef object find
    cdef Window window  # the last one found


@cython.final
cdef class Rate:
    cdef Calendar calendar  # None unless its kind is CALENDAR
    cdef Shape shape
    cdef readonly uint64_t count
    cdef readonly bytes label
    cdef bytes policy
    cdef tuple text_header, binary_header  # the policy header, cached on first use


cdef Rate ban_rate()
cdef double checked_cost(object cost) except -1
