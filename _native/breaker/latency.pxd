"""The average latency of a breaker's successful calls on the host. It never expires.

Two moving averages share one word, in microseconds:  to the first answer:32 | to the end:32.
They differ only for streams. Zero means that none has been seen.

One breaker may cover quick calls and slow ones, and an average hides the slow ones. So each process
also keeps the latency of its `Slowest` recent successes.
"""

from libc.stdint cimport uint32_t, uint64_t

from ..base.atomics cimport load_relaxed, store


cdef extern from *:
    const uint64_t HUNG_AFTER "30000000000ULL"  # no call counts as hung in under 30 s
    const uint64_t SLOWEST_FOR "600000000000ULL"  # 10 min from the last success half as slow

cdef enum:
    TOO_LONG = 4  # times the average latency
    WEIGHT = 8  # each success moves the average an eighth of the way

cdef enum Span:  # the bit offset in the word
    TO_END = 0
    TO_ANSWER = 32


cdef struct Slowest:
    uint64_t took, until


cdef inline uint64_t since(uint64_t then, uint64_t now) noexcept nogil:
    return now - min(then, now)


cdef inline uint64_t average_latency(const uint64_t* word, Span span) noexcept nogil:
    """Return the average in nanoseconds."""
    return <uint64_t><uint32_t>(load_relaxed(word) >> <int>span) * 1000


cdef inline void record_latency(
    uint64_t* word, Span span, uint64_t took, bint was_overdue
) noexcept nogil:
    """Add a sample. A slow one moves the average little, unless it was wrongly counted as hung.

    If two workers store at once, one sample is lost.
    """
    cdef uint64_t seen = load_relaxed(word), old = <uint32_t>(seen >> <int>span)
    cdef uint64_t new = min(max(took // 1000, <uint64_t>1), <uint64_t>0xFFFFFFFFU)
    if old and was_overdue:
        new = max(old, new // 2)
    elif old:
        new = (old * (WEIGHT - 1) + min(new, old * (WEIGHT + 1))) // WEIGHT
    if new != old:
        store(word, seen ^ (old ^ new) << <int>span)


cdef inline uint64_t slowest_time(const Slowest* slowest, uint64_t now) noexcept nogil:
    return slowest.took if now < slowest.until else 0


cdef inline void record_slowest(
    Slowest* slowest, uint64_t took, uint64_t average, uint64_t now
) noexcept nogil:
    """Raise the slowest latency in bounded steps, so that one outlier does not hide a hang."""
    cdef uint64_t old = slowest_time(slowest, now)
    if 2 * took >= old:
        slowest.took = max(old, min(took, WEIGHT * max(old, average)))
        slowest.until = now + SLOWEST_FOR
