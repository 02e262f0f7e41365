from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.host cimport Host
from ..shm.layout cimport RedisState
from ..ratelimit.store cimport Store


cdef class FallbackStore(Store):
    cdef Host host
    cdef RedisState* state
    cdef object start, send
    cdef uint64_t started  # the worker id for which `start` was last called
    cdef public bint disconnected  # this process has no connection, whatever others have

    cdef bint host_in_outage(self) noexcept
    cdef bint uses_fallback(self) except -1
    cdef bint used_fallback_lately(self, uint64_t now) noexcept
    cdef int debit(self, Charge charge) except -1
    cdef int take_locally(self, Charge* charges, size_t count) except -1


cdef void scale_to_share(Charge* charges, size_t count, uint64_t hosts) noexcept
