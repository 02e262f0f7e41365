cimport cython
from libc.stdint cimport uint64_t

from ..shm.records cimport Record
from .demand cimport Demand
from .flights cimport Flight
from .queue_estimator cimport QueueEstimator


@cython.final
cdef class AdaptiveLimit:
    cdef Record record
    cdef QueueEstimator estimator
    cdef Demand demand
    cdef int rank  # of the latest request
    cdef uint64_t owner, resets, shared_at
    cdef readonly uint64_t in_flight

    cpdef void refresh(self, uint64_t resets) noexcept
    cdef uint64_t allowance(self, uint64_t owner, int rank, uint64_t now) noexcept
    cdef void on_reject(self, int rank, uint64_t now) noexcept
    cdef void begin(self, Flight* flight, int rank, uint64_t now) noexcept
    cdef void end(self, Flight* flight, uint64_t now) noexcept

    cdef uint64_t limit_of(self, int rank) noexcept
    cdef uint64_t* shared_word(self) noexcept
    cdef void recall(self) noexcept
