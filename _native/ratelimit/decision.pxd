cimport cython
from libc.stdint cimport uint64_t

from .charges cimport Charge


@cython.final
cdef class Decision:
    cdef readonly bint allowed
    cdef readonly uint64_t remaining
    cdef uint64_t delay, fill


cdef Decision decide(const Charge* charges, size_t size, bint allowed, bint is_enabled)
