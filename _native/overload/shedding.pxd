cimport cython
from libc.stdint cimport uint64_t

from ..http.key_lists cimport KeyLists
from ..http.request cimport Request
from ..shm.host cimport Attachment
from .adaptive_limit cimport Flight
from .app_queue cimport AppQueue
from .clients cimport Clients, Place
from .delay cimport Signals
from .server_queue cimport ServerQueue
from .workers cimport WorkerCount


@cython.final
cdef class Shedder:
    cdef Attachment attachment
    cdef uint64_t max_wait
    cdef tuple key
    cdef KeyLists lists
    cdef public object find_queue
    cdef object warn
    cdef Clients clients
    cdef AppQueue app_queue
    # The rest belongs to the process that `owner` names.
    cdef uint64_t owner, resets
    cdef ServerQueue queue
    cdef uint64_t next_search
    cdef WorkerCount workers
    cdef uint64_t running

    cdef int refresh(self, Request request, uint64_t now) except -1
    cdef InFlight arrive(self, Request request)
    cdef bint holds_too_many(self, InFlight flight) noexcept
    cdef bint sheds(self, InFlight flight, Request request, uint64_t max_wait) except -1
    cdef int note_refused(self, InFlight flight, Request request, object refusal) except -1
    cdef int count(self, InFlight flight, Request request, uint64_t delay) except -1


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class InFlight:
    cdef Shedder shedder  # None once it has ended
    cdef ServerQueue queue
    cdef uint64_t owner, arrived, max_wait
    cdef Signals signals
    cdef Place place
    cdef uint64_t digest  # of its key; 0 until that is hashed
    cdef list results  # of its key's callables
    cdef Flight app_flight
    cdef bint is_shed, is_running

    cdef int begin(self, Request request, bint has_own_queue) except -1
    cdef void leave_app_queue(self) noexcept
    cdef int answered(self) except -1
    cdef int end(self) except -1


cdef uint64_t queued_at(InFlight flight, Request request, uint64_t now) except? 0
