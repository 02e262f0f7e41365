cimport cython
from libc.stdint cimport uint64_t

from ..base.clock cimport Clock
from ..shm.host cimport Attachment
from .delay cimport Signals


cdef enum:
    # From accept to the gate, a request takes 4 turns of the loop in a plain server, and up to this
    # many behind TLS and a framework's middleware.
    TURNS = 48


@cython.final
cdef class LoopTurns:
    cdef Attachment attachment  # keeps `clock` alive
    cdef Clock clock
    cdef object start
    cdef public object run  # a weak reference that dies when the loop stops, or None
    cdef bint runs_in_order
    cdef uint64_t due  # of the next tick, or 0 while the ticker is stopped
    cdef uint64_t last_request, busy_since
    cdef uint64_t turns[TURNS]  # when each of the latest began
    cdef size_t turn, quick_turns
    cdef size_t first_turns  # since the loop fell behind, until the next request; then 0
    cdef double depth  # the turns that a request is seen to take to reach the gate
    cdef uint64_t blocked, accounted  # the total time in slow turns, and that up to the last answer
    cdef double cost  # the time for which an average request holds the loop
    cdef uint64_t admitted_until  # when the loop will have run all that has been admitted
    cdef uint64_t last_event

    cdef bint has_stopped(self) except -1
    cdef uint64_t span_of(self, size_t turns, uint64_t now) noexcept
    cdef int measure(self, Signals* signals, uint64_t running, uint64_t now) except -1
    cdef void admit(self, uint64_t now) noexcept
    cdef uint64_t answer(self, uint64_t max_wait, uint64_t now) noexcept
