"""Chooses the entry that a new key replaces: a free one, or else the one that is least missed.

That is the one with the least of its burst used, and keys that were refused lately go last. But a
flood of new keys must not erase what another rule has counted for days. So an entry that *lasts*
is spared, the more so the smaller its *group* is beside the table's largest. A group is the counts
of one rule, its bans, the buckets of one span, or all that do not last. Each process samples the
table for their sizes.
"""

from libc.stdint cimport uint32_t, uint64_t

from ..base.atomics cimport Pair
from ..base.clock cimport SECOND
from ..base.siphash cimport rehash
from .entry cimport (
    COUNT_SPAN, SPAN_MASK, TICKS_MASK, decode_span, is_count, is_junk, number_of, span_of,
)
from .layout cimport WAYS, KeySet
from .table cimport CHOICES, GROUPS, Sample, Spot, Table


cdef enum:
    STAMP_SHIFT = 34  # refusals are timed in steps of 17 s
    SPARED_STEPS = 4
    # What is added to the share in use, which is 2 at most.
    REFUSED_LATELY = 4
    SMALLEST_GROUP = 32  # so a group of up to 80% of the largest outranks all of that one
    SAMPLED_SETS = 64
    SAMPLE_USES = 512


cdef inline uint32_t refusal_stamp(uint64_t now) noexcept nogil:
    return 1 + (now >> STAMP_SHIFT) % 255


cdef inline bint is_live(Pair entry, uint64_t now) noexcept nogil:
    return span_of(entry.head) != 0 and entry.tail > now and not is_junk(entry, now)


cdef inline bint _lasts(uint64_t head) noexcept nogil:
    return decode_span(span_of(head)) >= 3000 * SECOND  # an hour, less the codes of its settings


cdef inline uint64_t _group_of(uint64_t head) noexcept nogil:
    if not is_count(head):
        return span_of(head) if _lasts(head) else 0
    return SPAN_MASK + 1 + 2 * (head & TICKS_MASK) + (span_of(head) == COUNT_SPAN)


cdef inline size_t _find_group(const Sample* sample, uint64_t head) noexcept nogil:
    """The index of an entry's group, or the number of groups if the sample lacks it."""
    cdef uint64_t group = _group_of(head)
    cdef size_t i = 0
    while i < sample.count and sample.groups[i] != group:
        i += 1
    return i


cdef inline void _take_sample(Table* table, uint64_t seed, uint64_t now) noexcept nogil:
    cdef Sample* sample = &table.sample
    cdef uint64_t first = rehash(seed, 1) >> 1, sets = 2 * table.half, number
    cdef Pair entry
    cdef size_t way, i
    sample.count, sample.buckets, sample.most_buckets, sample.most_counts = 0, 0, 1, 1
    sample.uses_left = min(sets, <uint64_t>SAMPLE_USES)  # a small table changes sooner
    for number in range(first, first + min(sets, <uint64_t>SAMPLED_SETS)):
        for way in range(WAYS):
            entry = table.sets[number % sets].entries[way]
            i = _find_group(sample, entry.head) if is_live(entry, now) else <size_t>GROUPS
            if i == GROUPS:
                continue
            if i == sample.count:
                sample.groups[i], sample.sizes[i] = _group_of(entry.head), 0
                sample.count += 1
            sample.sizes[i] += 1
            if is_count(entry.head):
                sample.most_counts = max(sample.most_counts, sample.sizes[i])
            else:
                sample.most_buckets = max(sample.most_buckets, sample.sizes[i])
                sample.buckets += 1


cdef inline float _relative_size(const Sample* sample, uint64_t head) noexcept nogil:
    """From 0 to 1. One rule's buckets may have several spans, so all buckets also count as one."""
    cdef size_t i = _find_group(sample, head)
    cdef float size = sample.sizes[i] if i < sample.count else 0
    if not is_count(head):
        size *= <float>sample.buckets / sample.most_buckets
    return size / max(sample.buckets, sample.most_counts)


cdef inline float _cost(
    const Sample* sample, Pair entry, uint32_t hint, uint64_t now
) noexcept nogil:
    cdef uint64_t span = decode_span(span_of(entry.head))
    cdef uint32_t stamp = hint & 0xFF
    cdef float cost
    if is_count(entry.head):  # its limit is unknown here, so the larger number stays
        cost = <float>number_of(entry) / (<float>number_of(entry) + <float>1e6)
    else:
        cost = min(<float>(entry.tail - now) / <float>span, <float>2)
    if stamp and (refusal_stamp(now) + 255 - stamp) % 255 <= SPARED_STEPS:
        cost += REFUSED_LATELY
    if _lasts(entry.head):
        cost += SMALLEST_GROUP * (1 - _relative_size(sample, entry.head))
    return cost


cdef inline bint choose_victim(
    Table* table, KeySet** sets, uint64_t digest, uint64_t now, Spot* spot
) noexcept nogil:
    """Fill in `spot`, and return whether its entry is live. After a torn read, the swap fails."""
    cdef float least = 100, cost
    cdef KeySet* keys
    cdef Pair seen
    cdef size_t turn
    for turn in range(CHOICES):
        spot.keys, spot.way = sets[turn & 1], turn >> 1
        spot.seen = spot.keys.entries[spot.way]
        if not is_live(spot.seen, now):
            return False
    if table.sample.uses_left == 0:
        _take_sample(table, digest, now)
    table.sample.uses_left -= 1
    for turn in range(CHOICES):
        keys = sets[turn & 1]
        seen = keys.entries[turn >> 1]
        cost = _cost(&table.sample, seen, keys.hints[turn >> 1], now) if is_live(seen, now) else 0
        if cost < least:
            least, spot.keys, spot.way, spot.seen = cost, keys, turn >> 1, seen
    return True
