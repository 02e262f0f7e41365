"""Dates the requests in a first-in, first-out queue from samples of its length, as pure functions.

Requests are numbered as they are taken. If 40 have been taken and 7 wait, then number 47 has
arrived and number 48 has not. So each request's arrival lies between two samples. This needs
nothing from the request, and holds for uploads, TLS and Unix sockets alike.
"""

from libc.math cimport sqrt
from libc.stdint cimport uint64_t


cdef enum:
    SAMPLES = 48

cdef struct Sample:
    uint64_t at
    uint64_t arrived  # the number of the last request that had arrived

cdef struct Arrivals:
    size_t size
    Sample samples[SAMPLES]  # oldest first


cdef inline bint had_arrived(const Arrivals* arrivals, uint64_t number) noexcept:
    """Whether that request was waiting at the latest sample."""
    return arrivals.size and number <= arrivals.samples[arrivals.size - 1].arrived


cdef inline void restart(Arrivals* arrivals, uint64_t now, uint64_t taken) noexcept:
    """Note that nothing is waiting."""
    arrivals.samples[0] = Sample(now, taken)
    arrivals.size = 1


cdef inline void add_sample(
    Arrivals* arrivals, uint64_t now, uint64_t taken, uint64_t waiting
) noexcept:
    cdef Sample* samples = arrivals.samples
    cdef size_t i, kept = 0, size = arrivals.size
    for i in range(size):
        if i + 1 < size and samples[i + 1].arrived < taken:  # its requests have all been taken
            continue
        if size == SAMPLES and i % 2:  # a long queue is dated more coarsely
            continue
        # Some connections never become requests, so earlier samples may have counted too many.
        samples[kept] = Sample(samples[i].at, min(samples[i].arrived, taken + waiting))
        kept += 1
    samples[kept] = Sample(now, taken + waiting)
    arrivals.size = kept + 1


cdef inline void postpone(Arrivals* arrivals, uint64_t span) noexcept:
    """Leave a span of time since the latest sample out of every request's wait."""
    cdef size_t i
    for i in range(arrivals.size):
        arrivals.samples[i].at += span


cdef inline uint64_t last_absent(const Arrivals* arrivals, uint64_t number) noexcept:
    """The time of the latest sample at which that request had not arrived, or 0."""
    cdef size_t i = arrivals.size
    while i and arrivals.samples[i - 1].arrived >= number:
        i -= 1
    return arrivals.samples[i - 1].at if i else 0


cdef inline (uint64_t, uint64_t) arrival_of(
    Arrivals* arrivals, uint64_t number, uint64_t not_before
) noexcept:
    """The earliest time at which a request that `had_arrived` can have come, and a late guess."""
    cdef Sample* after = arrivals.samples
    cdef uint64_t earliest
    cdef double behind, share
    while after.arrived < number:
        after += 1
    if after == arrivals.samples:
        return max(after.at, not_before), max(after.at, not_before)
    if not_before >= after.at:
        return not_before, not_before
    earliest = max((after - 1).at, not_before)
    # Arrivals spread evenly between the samples, give or take the square root of their number.
    behind = after.arrived - number
    share = max(0, behind - sqrt(behind) - 1) / (after.arrived - (after - 1).arrived)
    return earliest, after.at - <uint64_t>(share * (after.at - earliest))
