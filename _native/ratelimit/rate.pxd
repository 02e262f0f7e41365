cimport cython
from libc.stdint cimport uint64_t

from .bucket cimport Shape


cdef enum:
    RATES_PER_LIMIT = 8


@cython.final
cdef class Rate:
    cdef Shape shape
    cdef uint64_t count
    cdef readonly bytes label
    cdef bytes policy
    cdef tuple text_header, binary_header  # the policy header, cached on first use


cdef double checked_cost(object cost) except -1
