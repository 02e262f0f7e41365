cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from .held_slots cimport HeldSlots
from .rule cimport CompiledRule
from ..overload.scaling cimport ScaledBuckets
from ..shm.slots cimport Slot


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class AppliedRule:
    cdef CompiledRule rule
    cdef tuple rates
    cdef uint64_t key
    cdef size_t first, last  # its charges
    cdef bint repeat  # only for its key: a second reading of the one before, or a preflight's
    cdef bint is_deposit  # a preflight's tokens, which go back if its answer shows it to be one
    cdef bint needs_slot  # a repeat that takes its rule's slot all the same
    cdef bint served
    cdef Slot place  # in its rule's queue
    cdef ScaledBuckets scaled
    cdef HeldSlots held
    cdef AppliedRule next


cdef AppliedRule with_open_breaker(AppliedRule applied)
cdef AppliedRule short_of_slots(AppliedRule applied, uint64_t arrival)
cdef bint can_wait_for_tokens(AppliedRule applied, const Charge* charges) noexcept
cdef AppliedRule with_delay(AppliedRule applied, const Charge* charges, uint64_t delay)
cdef AppliedRule denying_in_outage(AppliedRule applied)
cdef int vacate(AppliedRule applied) except -1
cdef void undo_scaled(AppliedRule applied) noexcept
cdef int count_refused(AppliedRule applied, AppliedRule blamed, object refusal) except -1
cdef void count_refused_by_view(AppliedRule applied) noexcept
