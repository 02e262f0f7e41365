from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.host cimport Host
from ..shm.layout cimport RedisState
from ..ratelimit.store cimport Ledger


cdef class OutageLedger(Ledger):
    cdef Host host
    cdef RedisState* state
    cdef uint64_t started
    cdef public bint cut_off  # this process has no connection, whatever others have

    cdef bint host_is_cut_off(self) noexcept
    cdef bint is_alone(self) except -1
    cdef bint was_lately_alone(self, uint64_t now) noexcept
    cdef int take_alone(self, Charge* charges, size_t count) except -1


cdef void share_out(Charge* charges, size_t count, uint64_t hosts) noexcept
