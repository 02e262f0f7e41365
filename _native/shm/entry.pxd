"""How a bucket is encoded in an entry of the key table.

The head is  tag:40 span:14 ticks:10.  The tail is the time at which the bucket is full again, in
nanoseconds, rounded up by `ticks` so that a reader of the tail alone forgives nothing. The span is
the time that an empty bucket takes to fill, to about three digits. It gives eviction the share in
use, and says which setting wrote the entry (ratelimit/intervals.pxd). A span of 0 means no bucket.

A span from COUNT_SPAN up marks a *count*: a number that stays as it is until a time, such as the
tokens used in a calendar window. The span less COUNT_SPAN is how many of the tail's low bits hold
the number, and the rest of the tail is the time, rounded up. In place of ticks it has its *owner*,
the index of its record. To release 0.1 it is a bucket that is nearly full.
"""

from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair


cdef extern from *:
    """
    static const uint64_t pg_powers_of_ten[19] = {
        1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000, 10000000000,
        100000000000, 1000000000000, 10000000000000, 100000000000000, 1000000000000000,
        10000000000000000, 1, 1};
    """
    const uint64_t[19] _POWERS "pg_powers_of_ten"
    const uint64_t LONGEST_WAIT "86400000000000ULL"
    const uint64_t YEAR "31536000000000000ULL"
    int _leading_zeros "__builtin_clzll"(unsigned long long) nogil

cdef enum:
    TAG_SHIFT = 24
    SPAN_SHIFT = 10
    SPAN_MASK = 0x3FFF
    TICKS_MASK = 0x3FF
    COUNT_SPAN = 15100  # 250 years, which no bucket's span reaches
    COUNT_BITS = 61


cdef inline uint64_t encode_span(uint64_t ns) noexcept nogil:
    cdef uint64_t exponent = 0
    while ns >= 1000:
        ns //= 10
        exponent += 1
    return 1 + exponent * 900 + (max(ns, <uint64_t>100) - 100)


cdef inline uint64_t decode_span(uint64_t span) noexcept nogil:
    return (100 + (span - 1) % 900) * _POWERS[(span - 1) // 900]


cdef inline uint64_t span_of(uint64_t head) noexcept nogil:
    return (head >> SPAN_SHIFT) & SPAN_MASK


cdef inline bint is_count(uint64_t head) noexcept nogil:
    return span_of(head) >= COUNT_SPAN


cdef inline uint64_t _number_mask(uint64_t head) noexcept nogil:
    return (1ULL << min(span_of(head) - COUNT_SPAN, <uint64_t>COUNT_BITS)) - 1


cdef inline uint64_t number_of(Pair entry) noexcept nogil:
    return entry.tail & _number_mask(entry.head) if is_count(entry.head) else 0


cdef inline uint64_t expiry_of_count(Pair entry) noexcept nogil:
    return entry.tail & ~_number_mask(entry.head) if is_count(entry.head) else 0


cdef inline Pair encode_count(
    uint64_t digest, uint64_t owner, uint64_t number, uint64_t expiry
) noexcept nogil:
    cdef uint64_t bits = 64 - _leading_zeros(number) if number else 0, mask = (1ULL << bits) - 1
    cdef Pair entry
    entry.head = digest << TAG_SHIFT | (COUNT_SPAN + bits) << SPAN_SHIFT | owner & TICKS_MASK
    entry.tail = (expiry + mask) & ~mask | number
    return entry


cdef inline bint is_junk(Pair entry, uint64_t now) noexcept nogil:
    """Whether an unrefilled entry owes more than any setting could have left in it.

    A real debt is at most the span plus LONGEST_WAIT; the rest is a margin. bucket.lua applies the
    same rule to Redis's values, with a margin of its own.
    """
    if is_count(entry.head):
        return (span_of(entry.head) > COUNT_SPAN + COUNT_BITS
                or entry.tail - now > 2 * (YEAR + _number_mask(entry.head)))
    return entry.tail - now > 2 * (decode_span(span_of(entry.head)) + LONGEST_WAIT)
