from libc.stdint cimport uint64_t

from ..base.clock cimport MILLISECOND
from ..base.siphash cimport rehash
from ..overload.demand cimport HIGH, LOW
from ..shm.host cimport Attachment, Host
from ..shm.slots cimport Slot


cdef struct Turn:  # what decides a request's turn for a slot
    int priority, rank
    int age  # how long it has waited for a slot, from 1 to AGES; or 0
    uint64_t arrival  # its sequence number among this process's waiters, or 0
    uint64_t max_wait  # the default wait for a lower priority's slot; 0 if no rule has a priority

cdef enum:
    AGES = 8


cdef inline uint64_t default_max_wait() noexcept:
    return 250 * MILLISECOND


cdef inline uint64_t place_of(const Turn* turn, bint by_priority) noexcept:
    """Its sort key among this process's waiters. A request that has not waited is behind them."""
    cdef uint64_t last = (<uint64_t>1 << 60) - 1
    return <uint64_t>(<int>HIGH - turn.priority if by_priority else 0) << 60 | (
        turn.arrival or last)


cdef inline uint64_t priority_queue_of(uint64_t rule, int priority) noexcept:
    """The resource that counts a rule's waiters of one priority that outrank other requests."""
    return rehash(rehash(rule, 4), priority - <int>LOW)


cdef bint take_in_turn(
    Host host, uint64_t rule, uint64_t limit, const Turn* turn, Slot* slot, Slot* marker
) noexcept
cdef void mark_waiter(Host host, uint64_t rule, const Turn* turn, Slot* marker) noexcept
cdef void note_sighting(Attachment attachment, uint64_t rule, int priority) noexcept
cdef bint outranks_others(Attachment attachment, uint64_t rule, int priority) noexcept
