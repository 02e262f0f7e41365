from libc.stdint cimport uint64_t

from ..shm.records cimport Record
from .charges cimport Charge
from .store cimport Store


cdef struct Ban:  # a rule's settings
    uint64_t length  # nanoseconds; 0 for a rule that never bans
    uint64_t after  # strikes


cdef void prepare_ban(Charge* charge, Record record, uint64_t key) noexcept
cdef bint note_strike(
    Store store, Ban ban, Charge* charges, size_t count, bint is_excused
) except -1
cdef void forget_strikes(const Charge* charge) noexcept
