"""The key table: a fixed number of buckets, found by the keyed hash of their key, with no locks.

A key may live in any of the 16 entries of two sets, one in each half of the table. A search
alternates between the sets, left first, which puts a new key in the emptier one. An entry is never
zero again once used, so a search can stop at the first zero.

Two workers may insert one key at once, in different entries. So each first writes a *placeholder*
(the tag, no span, and a unique number), then scans the other 15. At least one sees the other. If it
finds a bucket it withdraws; if it finds a placeholder it cancels that. A placeholder that survives
becomes the bucket. One left by a dead worker counts as a free entry.
"""

from libc.stdint cimport uint32_t

from ..base.atomics cimport add, load, load_pair, swap_pair
from .entry cimport TAG_SHIFT, span_of
from .eviction cimport choose_victim, is_live, refusal_stamp
from .layout cimport WAYS


cdef enum:
    VACANT = 1  # the head of an entry that is free, but has been used
    MAX_COUNTED = 100000  # sets of each half: all of them, up to a million keys


cdef inline uint32_t _hint(uint64_t digest, uint32_t stamp) noexcept nogil:
    return <uint32_t>(digest >> 40) << 8 | stamp


cdef void note_refusal(Spot* spot, uint64_t digest, uint64_t now) noexcept nogil:
    cdef uint32_t hint = _hint(digest, refusal_stamp(now))
    if spot.keys.hints[spot.way] != hint:
        spot.keys.hints[spot.way] = hint


cdef inline bint _is_only_placeholder(KeySet** sets, uint64_t digest, Pair* own) noexcept nogil:
    cdef Pair* other
    cdef Pair seen
    cdef size_t turn
    for turn in range(CHOICES):
        other = &sets[turn & 1].entries[turn >> 1]
        if other != own and is_tagged(load(&other.head), digest):
            seen = load_pair(other)
            if is_tagged(seen.head, digest) and seen.head > VACANT:
                if span_of(seen.head) or not swap_pair(other, seen, VACANT, 0):
                    return False
    return True


cdef bint insert(Table* table, uint64_t digest, Pair entry, uint64_t now) noexcept nogil:
    """Add a key that `find` did not find. False on a race with another worker: find again."""
    cdef KeySet* sets[2]
    cdef Spot spot
    cdef Pair placeholder
    cdef Pair* own
    cdef bint evicts
    locate(table, digest, sets)
    evicts = choose_victim(table, sets, digest, now, &spot)
    if is_tagged(spot.seen.head, digest) and span_of(spot.seen.head):
        return False
    own = &spot.keys.entries[spot.way]
    placeholder.head = digest << TAG_SHIFT | 2
    placeholder.tail = add(&table.memory.last_insert, 1)
    if not swap_pair(own, spot.seen, placeholder.head, placeholder.tail):
        return False
    if evicts:
        add(&table.memory.evictions, 1)
    if not _is_only_placeholder(sets, digest, own):
        swap_pair(own, placeholder, VACANT, 0)
        return False
    spot.keys.hints[spot.way] = _hint(digest, 0)
    return swap_pair(own, placeholder, entry.head, entry.tail)


cdef uint64_t count_entries(Table* table, uint64_t now) noexcept nogil:
    """Count the buckets that are not full. Keys spread evenly, so a huge table is sampled."""
    cdef uint64_t part = min(table.half, <uint64_t>MAX_COUNTED), found = 0, half, i
    cdef Pair* entry
    cdef size_t way
    for half in range(2):
        for i in range(half * table.half, half * table.half + part):
            for way in range(WAYS):
                entry = &table.sets[i].entries[way]
                found += span_of(entry.head) != 0 and entry.tail > now
    return found * table.half // part


cdef void copy_entries(Table* table, Table* old, uint64_t now) noexcept nogil:
    cdef Pair entry
    cdef uint64_t i, digest
    cdef uint32_t hint
    cdef size_t way
    for i in range(2 * old.half):
        for way in range(WAYS):
            entry = old.sets[i].entries[way]
            hint = old.sets[i].hints[way]
            if is_live(entry, now):
                digest = <uint64_t>(hint >> 8) << 40 | entry.head >> TAG_SHIFT
                insert(table, digest, entry, now)
