"""The monotonic clock, in nanoseconds."""

from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec


cdef extern from "platform.h" nogil:
    const int _MONOTONIC "PG_MONOTONIC"
    const uint64_t MILLISECOND "1000000ULL"
    const uint64_t SECOND "1000000000ULL"
    const uint64_t NEVER "UINT64_MAX"

# Where an injected clock keeps its nanoseconds, and then what to add to them for the date. NULL
# stands for the system's clocks.
ctypedef const uint64_t* Clock


cdef inline uint64_t read_clock(Clock clock) noexcept nogil:
    cdef timespec now
    if clock != NULL:
        return clock[0]
    clock_gettime(_MONOTONIC, &now)
    return <uint64_t>now.tv_sec * SECOND + <uint64_t>now.tv_nsec


cdef inline uint64_t read_date(Clock clock) noexcept nogil:
    """Nanoseconds since 1970."""
    cdef timespec now
    if clock != NULL:
        return clock[0] + clock[1]
    clock_gettime(CLOCK_REALTIME, &now)
    return <uint64_t>now.tv_sec * SECOND + <uint64_t>now.tv_nsec


cdef inline uint64_t divide_up(uint64_t amount, uint64_t unit) noexcept nogil:
    return amount // unit + (amount % unit != 0)


cdef inline object as_seconds(uint64_t span):
    return None if span == NEVER else span / 1e9
