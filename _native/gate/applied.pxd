cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from .held_slots cimport Hold
from .rule cimport CompiledRule
from ..overload.scaling cimport Ration
from ..shm.slots cimport Slot


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Claim:
    cdef CompiledRule rule
    cdef tuple rates
    cdef uint64_t key
    cdef size_t first, last  # its charges
    cdef bint repeat  # only for its key: a second reading of the one before, or a preflight's
    cdef bint is_deposit  # a preflight's tokens, which go back if its answer shows it to be one
    cdef bint needs_slot  # a repeat that takes its rule's slot all the same
    cdef bint served
    cdef Slot place  # in its rule's queue
    cdef Ration ration
    cdef Hold hold
    cdef Claim next


cdef Claim with_open_breaker(Claim claim)
cdef Claim short_of_slots(Claim claim, uint64_t arrival)
cdef bint can_wait_for_tokens(Claim claim, const Charge* charges) noexcept
cdef Claim with_delay(Claim claim, const Charge* charges, uint64_t delay)
cdef Claim denying_in_outage(Claim claim)
cdef int vacate(Claim claim) except -1
cdef void undo_rations(Claim claim) noexcept
cdef int count_refused(Claim claim, Claim blamed, object refusal) except -1
cdef void count_overturned(Claim claim) noexcept
