cimport cython
from libc.stdint cimport uint64_t

from ..shm.host cimport Host
from ..shm.slots cimport Slot


cdef enum:
    MAX_THREADS = 256


@cython.final
@cython.no_gc
cdef class WorkerCount:
    cdef Host host
    cdef Slot slots[MAX_THREADS]
    cdef size_t own

    cdef void raise_to(self, uint64_t threads) noexcept
    cdef uint64_t total(self) noexcept
