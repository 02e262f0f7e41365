cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..base.clock cimport SECOND, read_clock
from ..shm.host cimport Attachment
from ..shm.layout cimport Memory
from ..ratelimit.rate cimport RATES_PER_LIMIT


cdef inline bint is_scaled(const Memory* memory) noexcept nogil:
    """A scale lapses when no worker keeps it up."""
    cdef uint64_t until = memory.load.scaled_until
    return until != 0 and until - read_clock(NULL) <= 60 * SECOND


@cython.final
cdef class ScaledBuckets:
    cdef Attachment attachment
    cdef Charge charges[RATES_PER_LIMIT]
    cdef size_t size

    cdef uint64_t take(
        self, Attachment attachment, const Charge* charges, size_t count, bint shared
    ) noexcept
    cdef void undo(self) noexcept
