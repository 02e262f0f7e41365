from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.host cimport Host
from ..shm.layout cimport RedisState
from ..ratelimit.store cimport Store


cdef class FallbackStore(Store):
    cdef Host host
    cdef RedisState* state
    cdef object start, send, on_debit
    cdef uint64_t started  # the worker id for which `start` was last called
    cdef public bint disconnected  # this process reaches no server, whatever others do
    cdef public bint has_new_debits  # `on_debit` has been called, and nobody has cleared this

    cdef bint is_reported(self, uint64_t* reporter) noexcept
    cdef bint uses_fallback(self) except -1
    cdef int take_locally(self, Charge* charges, size_t count) except -1
    cdef int overdraw_locally(self, Charge* charges, size_t count) except -1
    cdef void owe(self, const Charge* charge) noexcept
    cpdef int announce_debits(self) except -1


cdef void scale_to_share(Charge* charges, size_t count, uint64_t hosts) noexcept
