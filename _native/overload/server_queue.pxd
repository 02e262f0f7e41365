cimport cython
from libc.stdint cimport uint64_t

from ..base.clock cimport Clock
from ..shm.host cimport Attachment, Host
from ..shm.layout cimport Demand, Intake
from .arrivals cimport Arrivals
from .delay cimport Signals
from .loop_turns cimport LoopTurns


@cython.final
cdef class ServerQueue:
    cdef Attachment attachment  # keeps `clock` alive
    cdef Clock clock
    cdef object length
    cdef readonly LoopTurns loop
    cdef public uint64_t listener
    cdef public bint sees_all
    cdef uint64_t threads
    cdef bint looks_always, is_trusted
    cdef Intake own_intake
    cdef Arrivals arrivals
    cdef uint64_t next_look
    cdef bint is_length_unknown
    cdef uint64_t last_event  # when a request last started or ended
    cdef uint64_t stood_since  # of a queue of unknown length, less the time that is not counted
    cdef public object connections
    cdef Arrivals most_arrivals  # if every connection had a request waiting
    cdef uint64_t taken_here, next_count

    cdef uint64_t now(self, Clock clock, uint64_t now) noexcept
    cdef Intake* intake(self, Host host) noexcept
    cdef Demand* demand(self, Host host) noexcept
    cdef int look(self, Intake* intake, bint is_start, uint64_t now) except -1
    cdef void skip_absence(self, uint64_t empty, uint64_t now) noexcept
    cdef int bound_by_connections(self, Signals* signals, uint64_t now) except -1
    cdef int take(self, Host host, Signals* signals, uint64_t running, uint64_t now) except -1
    cdef int leave(self, Host host, bint was_shed, uint64_t now) except -1
