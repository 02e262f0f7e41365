"""Records which setting last wrote a bucket, so that a change of rate preserves the tokens used.

An entry has no room for that setting's *interval*, the time between two of its tokens. So the
entry's span doubles as a *code*, and `Extension.intervals` maps each code of each *limit* (a name
and a period) to an interval. A setting takes the code equal to its span, or else one nearby.

A cell of that map is  tag:30 expiry:24 ticks_per_ns-1:10 | the interval in ticks.  It is swapped
atomically, and may be reused once every bucket that has its code has refilled.

A coded entry stores its ticks inverted. Any other is *uncoded*, and each reader drains it at its
own rate. Release 0.1 writes only uncoded entries, and rescales one whose span is not its own. So
while its workers run, an entry keeps the span that they expect, and an uncoded one stays uncoded: a
bucket that alternated between the two forms would refill each time.
"""

from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load_pair
from ..base.siphash cimport rehash
from ..shm.entry cimport LONGEST_WAIT, SPAN_SHIFT, TICKS_MASK, decode_span, span_of
from ..shm.layout cimport INTERVALS
from ..shm.table cimport Table
from .bucket cimport Drain


cdef enum:
    EXPIRY_SHIFT = 10
    EXPIRY_MASK = 0xFFFFFF
    EXPIRY_UNIT_SHIFT = 40  # 18 minutes
    CELL_TAG_SHIFT = 34


cdef inline Pair* cell_at(Table* table, uint64_t digest) noexcept nogil:
    return &table.extension.intervals[digest % INTERVALS]


cdef inline uint64_t expiry_of(Pair cell) noexcept nogil:
    return cell.head >> EXPIRY_SHIFT & EXPIRY_MASK


cdef inline bint is_cell_of(Pair cell, uint64_t digest, Drain drain) noexcept nogil:
    return ((cell.head ^ digest) >> CELL_TAG_SHIFT == 0 and cell.tail == drain.interval
            and (cell.head & TICKS_MASK) + 1 == drain.ticks_per_ns)


cdef inline bint read_drain(
    Table* table, uint64_t limit, uint64_t head, Drain* drain
) noexcept nogil:
    """Look up an entry's interval. False, with `drain` untouched, if the entry is uncoded."""
    cdef uint64_t digest = rehash(limit, span_of(head))
    cdef Pair cell = load_pair(cell_at(table, digest))
    if ((cell.head ^ digest) >> CELL_TAG_SHIFT or cell.tail == 0
            or ~head & TICKS_MASK > cell.head & TICKS_MASK):
        return False
    drain.interval = cell.tail
    drain.ticks_per_ns = (cell.head & TICKS_MASK) + 1
    return True


cdef inline bint has_own_code(
    Table* table, uint64_t limit, Drain drain, uint64_t code, uint64_t tail
) noexcept nogil:
    """Whether the code is registered to this setting until `tail`, and may be written."""
    cdef uint64_t digest = rehash(limit, code)
    cdef Pair cell = cell_at(table, digest)[0]
    return (is_cell_of(cell, digest, drain) and expiry_of(cell) > tail >> EXPIRY_UNIT_SHIFT
            and (code == drain.span or table.last_worker_id == table.memory.last_worker_id))


cdef inline bint looks_own(Drain drain, uint64_t code, uint64_t head) noexcept nogil:
    """Whether this setting wrote the entry, provided that it `has_own_code`."""
    return span_of(head) == code and ~head & TICKS_MASK < drain.ticks_per_ns


cdef inline bint is_too_short(uint64_t own_span, uint64_t span) noexcept nogil:
    """Whether release 0.1, with `span`, would cut a debt of `own_span` down to its own burst.

    An uncoded entry with such a span is read as the share used, as that release reads it.
    bucket.lua repeats this test, since only the script sees the stored span.
    """
    return decode_span(span) + LONGEST_WAIT < decode_span(own_span)


cdef inline uint64_t coded(uint64_t code, uint64_t ticks) noexcept nogil:
    """An entry's head, less its tag."""
    return code << SPAN_SHIFT | TICKS_MASK - ticks


cdef uint64_t choose_code(
    Table* table, uint64_t limit, Drain drain, uint64_t* last_code, Pair seen, uint64_t ticks,
    uint64_t tail, uint64_t now
) noexcept nogil
