cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from ..base.atomics cimport Pair
from ..shm.host cimport Host
from .demand cimport Standing


cdef struct Client:  # one entry of `Extension.clients`
    uint32_t updated  # in milliseconds, as is `used`
    uint32_t used  # the time for which its requests have run, those in flight included
    uint16_t tag  # 14 bits of its key's hash, and two flags
    uint16_t served  # in sixteenths of a request
    uint16_t shed  # requests
    uint8_t running, running_before  # in flight, by the period in which they began

cdef struct Place:  # of the client of one request
    Pair* entry
    uint16_t tag
    uint32_t began
    Client client  # as it was when the request arrived; all zeros for a newcomer

cdef struct Totals:
    uint32_t at
    double used, served  # of all clients
    double repeat_used, repeats  # of those that were served more than once, and their number


@cython.final
cdef class Clients:
    cdef Host host
    cdef Totals totals
    cdef bint has_totals

    cdef void find(self, Place* place, uint64_t key, uint64_t now) noexcept
    cdef Standing standing(self, const Place* place, uint64_t max_wait, uint64_t now) noexcept
    cdef bint is_slow(self, const Place* place, uint64_t max_wait) noexcept
    cdef bint may_run_another(self, const Place* place, uint64_t workers) noexcept
    cdef void add_up(self, uint32_t now) noexcept


cdef bint holds_loop(const Place* place) noexcept
cdef void note_shed(Place* place, uint64_t now) noexcept
cdef void note_begin(Place* place, uint64_t now) noexcept
cdef void note_end(Place* place, bint held_loop, uint64_t now) noexcept
