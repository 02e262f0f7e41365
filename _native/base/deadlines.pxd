cimport cython
from libc.stdint cimport uint64_t

from .clock cimport Clock


@cython.final
@cython.no_gc
cdef class Deadline:
    cdef uint64_t at  # NEVER for a request that has none, and must not see another's
    cdef Clock clock
    cdef object owner  # of the clock; None once the request has ended
    cdef size_t request  # the address of its environ or scope
    cdef Deadline outer  # of a request that was still open in this context


@cython.final
@cython.no_gc
cdef class DeadlineHold:
    cdef Deadline deadline


cdef Py_ssize_t open_deadlines  # in this process

cdef DeadlineHold begin_deadline(uint64_t at, Clock clock, object owner, object raw)
cdef uint64_t nanoseconds_left(Deadline deadline) noexcept
cdef bint is_due(Deadline deadline) noexcept
cdef Deadline current_deadline()
