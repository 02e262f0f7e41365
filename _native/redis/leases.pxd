from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.layout cimport Lease, Memory


cdef Lease* find_lease(Memory* memory, const Charge* charge) noexcept nogil
cdef bint spend(Lease* lease, Charge* charge) noexcept nogil
cdef bint put_back(Memory* memory, const Charge* charge) noexcept nogil
cdef uint64_t unspent(Lease* lease, uint64_t now) noexcept nogil
cdef uint64_t note_demand(
    Memory* memory, const Charge* charge, bint served, uint64_t timeout
) noexcept nogil
cdef void install(Memory* memory, const Charge* charge, uint64_t sent_at) noexcept nogil
