cimport cython
from libc.stdint cimport uint64_t

from ..http.keys cimport RequestKey
from ..http.paths cimport Match
from ..http.request cimport Request
from ..ratelimit.charges cimport Charge
from ..ratelimit.store cimport Store
from .held_slots cimport HeldSlots
from .priority cimport Turn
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
    cdef RequestKey listed_key  # for the lists of top keys
    cdef Match match  # these two are only kept alive for `listed_key`
    cdef list results
    cdef size_t first, last  # its slice of the permit's charges
    # Charges a key, but is left out of the rule's counters, headers, breaker and `concurrency`.
    # Either a second value of the previous entry's key, or a bucket of a preflight.
    cdef bint is_extra
    cdef bint is_deposit  # tokens that are returned if the answer shows a real preflight
    cdef bint needs_slot  # an extra entry that does count towards `concurrency`
    cdef bint has_ban  # the last of its charges is its ban's
    cdef bint served
    cdef Slot queue_slot
    cdef ScaledBuckets scaled
    cdef HeldSlots held
    cdef AppliedRule next


cdef AppliedRule find_open_breaker(AppliedRule applied)
cdef AppliedRule take_all_slots(AppliedRule applied, const Turn* turn)
cdef bint can_wait_for_tokens(AppliedRule applied, const Charge* charges) noexcept
cdef AppliedRule find_by_delay(AppliedRule applied, const Charge* charges, uint64_t delay)
cdef AppliedRule note_strikes(AppliedRule applied, Store store, Charge* charges, AppliedRule blamed)
cdef AppliedRule find_denying_in_outage(AppliedRule applied)
cdef int release_all(AppliedRule applied) except -1
cdef void undo_scaled(AppliedRule applied) noexcept
cdef int count_keys(AppliedRule applied, Request request) except -1
cdef int count_refused(
    AppliedRule applied, Request request, AppliedRule blamed, object refusal
) except -1
cdef void count_refused_by_view(AppliedRule applied) noexcept
