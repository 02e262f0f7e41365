"""Counts the heaviest and the most refused keys of each rule, and of shedding, in fixed memory.

This is the Space-Saving algorithm (Metwally, Agrawal and El Abbadi), in sets of eight entries. A
key that is not in its set replaces the entry of the lowest rank, and inherits that rank, so it gets
the time to show whether it is heavy. Its count starts at 1, so a count is never too high.

Once a list's total passes `SAMPLED_FROM`, a new key is let in only by chance, which saves most
writes. A key with 1% then misses 0.3% of its count on average, and 5% once in ten million.

All lists share the entries. So ranks are compared as shares of their own list's total, and a flood
under one rule does not push out the keys of a quiet one.

    head    the key's id:51  its list:13
    tail    rank:32  count:32

Two generations take turns, half an hour each. A reader adds up the current one and the one before.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from ..base.atomics cimport Pair, add, load_pair, load_relaxed, swap, swap_pair
from ..base.clock cimport SECOND
from ..base.siphash cimport siphash
from .layout cimport RECORDS, TOP_SETS, TOP_WAYS, Extension, KeyLabel, TopKeys


cdef enum KeyList:  # a list's number is twice its record's index, or `RECORDS` for shedding, plus
    HEAVIEST
    MOST_REFUSED

cdef enum:
    LIST_MASK = 0x1FFF
    SAMPLED_FROM = 1 << 15
    LISTED_COUNT = 16  # a key is listed if it has this count,
    LISTED_SHARE = 500  # or one in this many of its list's total


cdef inline uint64_t period_at(uint64_t now) noexcept nogil:
    return now // (1800 * SECOND) + 1


cdef inline TopKeys* current_generation(Extension* shared, uint64_t now) noexcept nogil:
    cdef uint64_t period = period_at(now)
    cdef TopKeys* top = &shared.top_keys[period & 1]
    cdef uint64_t seen = load_relaxed(&top.period)
    if seen != period and swap(&top.period, seen, period):
        memset(top.labels, 0, sizeof(top.labels))  # so that no key's text outlasts its count
        memset(top.totals, 0, sizeof(top.totals))
        memset(top.entries, 0, sizeof(top.entries))
    return top


cdef inline float _share(TopKeys* top, Pair entry) noexcept nogil:
    cdef size_t number = min(entry.head & LIST_MASK, <uint64_t>(2 * RECORDS + 1))
    return <float><uint32_t>(entry.tail >> 32) / (top.totals[number] + 1)


cdef inline uint32_t count_key(
    TopKeys* top, uint64_t head, uint32_t chance, size_t* place
) noexcept nogil:
    """Count one request. Return the key's count, or 0 if it was not let in. `chance` is random."""
    cdef size_t first = ((head >> 32) * TOP_SETS >> 32) * TOP_WAYS, way, lowest
    cdef Pair* entries = &top.entries[first]
    cdef Pair entry, seen
    cdef float share, least
    cdef uint64_t rank, total = top.totals[head & LIST_MASK]
    for _ in range(4):
        for way in range(TOP_WAYS):
            if load_relaxed(&entries[way].head) == head:
                place[0] = first + way
                return <uint32_t>add(&entries[way].tail, 1ULL << 32 | 1)
        if chance * total >> 32 >= SAMPLED_FROM:
            break
        lowest, seen = 0, load_pair(&entries[0])
        least = _share(top, seen)
        for way in range(1, TOP_WAYS):
            entry = load_pair(&entries[way])
            share = _share(top, entry)
            if share < least:
                lowest, seen, least = way, entry, share
        # The cap keeps a key that came once from outranking one that has 1%.
        rank = <uint64_t>(min(least, <float>0.0025) * total + 1.5)
        if swap_pair(&entries[lowest], seen, head, rank << 32 | 1):
            place[0] = first + lowest
            return 1
    return 0


cdef inline bint is_due_a_label(uint32_t count, uint64_t total, bint lacks_text) noexcept nogil:
    """At each power of two, so that it is seldom written, and one that a race has torn heals.

    A label `lacks_text` if it was written before its rule had `show_keys`.
    """
    return (lacks_text or count & (count - 1) == 0) and count > 0 and (
        count >= LISTED_COUNT or <uint64_t>count * 2 * LISTED_SHARE >= total)


cdef inline uint32_t checksum_of(KeyLabel* label, uint64_t head, uint64_t owner) noexcept nogil:
    """`owner` is the digest of the rule's name, since another rule may take over its record."""
    return <uint32_t>siphash(head, owner, <const char*>label + 4, sizeof(KeyLabel) - 4)
