from libc.stdint cimport uint64_t


cdef extern from "clock.h" nogil:
    uint64_t _monotonic "pg_monotonic"()
    uint64_t _quick_monotonic "pg_quick_monotonic"()

    const uint64_t MILLISECOND "1000000ULL"
    const uint64_t SECOND "1000000000ULL"
    const uint64_t NEVER "UINT64_MAX"

# Where an injected clock keeps its nanoseconds, or NULL for the system's monotonic clock.
ctypedef const uint64_t* Clock


cdef inline uint64_t read_clock(Clock clock) noexcept nogil:
    return _monotonic() if clock == NULL else clock[0]


cdef inline uint64_t glance_at_clock(Clock clock) noexcept nogil:
    """Cheaper, and up to two microseconds behind."""
    return _quick_monotonic() if clock == NULL else clock[0]


cdef inline uint64_t divide_up(uint64_t amount, uint64_t unit) noexcept nogil:
    return amount // unit + (amount % unit != 0)


cdef inline object as_seconds(uint64_t span):
    return None if span == NEVER else span / 1e9
