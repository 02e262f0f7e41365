"""The monotonic clock, in nanoseconds."""

from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec


cdef extern from "platform.h" nogil:
    const int _MONOTONIC "PG_MONOTONIC"
    const int _COARSE "PG_COARSE"
    const uint64_t MILLISECOND "1000000ULL"
    const uint64_t SECOND "1000000000ULL"
    const uint64_t NEVER "UINT64_MAX"

# Where an injected clock keeps its nanoseconds, and then what to add to them for the date. NULL
# stands for the system's clocks.
ctypedef const uint64_t* Clock


cdef inline uint64_t _read_system(int which) noexcept nogil:
    cdef timespec now
    clock_gettime(which, &now)
    return <uint64_t>now.tv_sec * SECOND + <uint64_t>now.tv_nsec


cdef inline uint64_t read_clock(Clock clock) noexcept nogil:
    return _read_system(_MONOTONIC) if clock == NULL else clock[0]


cdef inline uint64_t read_coarse_clock(Clock clock) noexcept nogil:
    """Up to 10 ms behind `read_clock`: for statistics, and never for a decision."""
    return _read_system(_COARSE) if clock == NULL else clock[0]


cdef inline uint64_t read_date(Clock clock) noexcept nogil:
    """Nanoseconds since 1970."""
    return _read_system(CLOCK_REALTIME) if clock == NULL else clock[0] + clock[1]


cdef inline uint64_t divide_up(uint64_t amount, uint64_t unit) noexcept nogil:
    return amount // unit + (amount % unit != 0)


cdef inline object as_seconds(uint64_t span):
    return None if span == NEVER else span / 1e9
