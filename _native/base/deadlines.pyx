"""The deadline of the request that is being served.

It is in a context variable, so each thread, greenlet and task has its own, and those that inherit a
request's context share it. The variable is never reset, which only the context that set it could
do. The deadline is ended instead, and so ends for every copy of that context.
"""

cimport cython
from cpython.contextvars cimport PyContextVar_Set, get_value

import os
from contextvars import ContextVar

from .clock cimport MILLISECOND, NEVER, read_clock

cdef object CURRENT = ContextVar("pyguard.deadline")
cdef uint64_t EARLY = 5 * MILLISECOND  # by which a time-out that was set to the deadline may fire
open_deadlines = 0
# A child, such as a pool's worker, would never see the end of the request that forked it.
os.register_at_fork(after_in_child=lambda: CURRENT.set(None))


@cython.final
@cython.no_gc
cdef class Deadline:
    pass


@cython.final
@cython.no_gc
cdef class DeadlineHold:
    """Ends a request's deadline when it is freed."""

    def __dealloc__(self):
        global open_deadlines
        if self.deadline is not None:
            open_deadlines -= 1
            self.deadline.owner = None


cdef Deadline _first_open(Deadline deadline):
    while deadline is not None and deadline.owner is None:
        deadline = deadline.outer
    return deadline


cdef Deadline current_deadline():
    return _first_open(get_value(CURRENT)) if open_deadlines else None


cdef DeadlineHold begin_deadline(uint64_t at, Clock clock, object owner, object raw):
    """Make this the current deadline. Return None if there is none, and no other to hide.

    Another may be open: that of a request which makes this one, or whose stream has not ended.
    """
    global open_deadlines
    cdef Deadline outer = current_deadline(), deadline
    cdef DeadlineHold hold
    if outer is not None and outer.request == <size_t><void*>raw and outer.clock == clock:
        at = min(at, outer.at)  # the same request, under a second guard
    if at == NEVER and (outer is None or outer.at == NEVER):
        return None
    deadline = outer
    while deadline is not None:  # or requests that overlap would make an endless chain
        deadline.outer = _first_open(deadline.outer)
        deadline = deadline.outer
    deadline = Deadline.__new__(Deadline)
    deadline.at, deadline.clock, deadline.owner = at, clock, owner
    deadline.request, deadline.outer = <size_t><void*>raw, outer
    PyContextVar_Set(CURRENT, deadline)
    hold = DeadlineHold.__new__(DeadlineHold)
    hold.deadline = deadline
    open_deadlines += 1
    return hold


cdef uint64_t nanoseconds_left(Deadline deadline) noexcept:
    """NEVER if there is no deadline."""
    if deadline is None or deadline.owner is None or deadline.at == NEVER:
        return NEVER
    return deadline.at - min(deadline.at, read_clock(deadline.clock))


cdef bint is_due(Deadline deadline) noexcept:
    """Whether whatever fails now may have been cut short by this deadline."""
    return nanoseconds_left(deadline) <= EARLY


def time_left():
    """Return the seconds until the current request's deadline, or None if it has none.

        cursor.execute(query, timeout=pyguard.time_left())

    It is 0 once the deadline has passed, and None once the request has ended.
    """
    cdef uint64_t left = nanoseconds_left(current_deadline())
    return None if left == NEVER else left / 1e9
