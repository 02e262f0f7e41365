"""Gives the slots of a rule's `concurrency` to the highest priority that asks, across the host.

A running request cannot be taken back, and a reserved slot is wasted. So a request that finds no
slot, and outranks others that use the rule, waits for the next one. A request leaves one slot free
for each waiter that is ahead of it: of a higher priority, or of its own and older.

Processes tell each other through *markers*: slots of other resources, which go with a process that
dies. A waiter's shows its priority and age. A holder has one unless its priority is normal, so the
requests of a worker that knows nothing of this count as normal. Markers only ever lower the limit
that `take_slot` is given, so no race between them can let it be passed.
"""

from ..base.clock cimport NEVER, SECOND, read_clock
from ..overload.demand cimport NORMAL
from ..shm.slots cimport queue_of, release_slot, slots_in_use, take_slot


cdef enum:
    LEVELS = 3 * AGES
    SIGHTINGS = 1024  # rules; of two that collide, the one seen last is remembered

cdef struct Sighting:  # when this process last saw one priority compete for one rule's slots
    uint64_t rule, at

cdef Sighting sightings[SIGHTINGS][3]
cdef uint64_t RECENT = 10 * SECOND


cdef inline uint64_t _holders_of(uint64_t rule, int priority) noexcept:
    return rehash(rehash(rule, 5), priority - <int>LOW)


cdef inline Sighting* _sighting(uint64_t rule, int priority) noexcept:
    return &sightings[(rule >> 1) % SIGHTINGS][priority - <int>LOW]


cdef inline int _level(const Turn* turn) noexcept:
    return AGES * (turn.priority - <int>LOW) + turn.age


cdef inline uint64_t _waiters_of(uint64_t rule, int level) noexcept:
    return rehash(rehash(rule, 6), level)


cdef uint64_t _waiters_ahead(Host host, uint64_t rule, const Turn* turn) noexcept:
    cdef uint64_t ahead = 0
    cdef int level
    if slots_in_use(host, queue_of(rule)):
        for level in range(_level(turn) + 1, LEVELS + 1):
            ahead += slots_in_use(host, _waiters_of(rule, level))
    return ahead


cdef bint take_in_turn(
    Host host, uint64_t rule, uint64_t limit, const Turn* turn, Slot* slot, Slot* marker
) noexcept:
    """Take a slot, if that leaves one for each waiter that is ahead."""
    cdef uint64_t ahead = _waiters_ahead(host, rule, turn)
    if ahead >= limit or not take_slot(host, rule, limit - ahead, slot):
        return False
    if turn.priority != NORMAL:
        take_slot(host, _holders_of(rule, turn.priority), NEVER, marker)
    return True


cdef void mark_waiter(Host host, uint64_t rule, const Turn* turn, Slot* marker) noexcept:
    """Replace a waiter's marker. The old one goes last, so that nobody slips in between."""
    cdef Slot old = marker[0]
    marker.cell = NULL
    take_slot(host, _waiters_of(rule, _level(turn)), NEVER, marker)
    release_slot(host, &old)


cdef void note_sighting(Attachment attachment, uint64_t rule, int priority) noexcept:
    _sighting(rule, priority)[0] = Sighting(rule, read_clock(attachment.clock))


cdef bint outranks_others(Attachment attachment, uint64_t rule, int priority) noexcept:
    """Whether this process has recently seen a lower priority hold the rule's slot, or lack one.

    Present holders alone would not do. At half of the capacity of four slots, high priority holds
    them all a tenth of the time, and those of its requests would be refused.
    """
    cdef Host host = attachment.host
    cdef Sighting seen
    cdef int lower
    if (priority == HIGH and slots_in_use(host, rule) > slots_in_use(host, _holders_of(rule, HIGH))
            or priority == NORMAL and slots_in_use(host, _holders_of(rule, LOW))):
        note_sighting(attachment, rule, priority - 1)
        return True
    for lower in range(<int>LOW, priority):
        seen = _sighting(rule, lower)[0]
        if seen.rule == rule and read_clock(attachment.clock) - seen.at < RECENT:
            return True
    return False
