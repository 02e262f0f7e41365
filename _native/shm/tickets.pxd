cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair
from .host cimport Host
from .layout cimport SemaphoreState


cdef enum:
    KEY_SHIFT = 16  # a ticket has the upper 48 bits of its key's hash

cdef struct Ticket:
    Pair* cell  # NULL when there is none
    uint64_t head  # as it was issued


@cython.final
cdef class Tickets:
    cdef Host host
    cdef size_t index

    cdef SemaphoreState* state(self) noexcept
    cdef bint issue(self, uint64_t key, Ticket* ticket) noexcept
    cdef list queue(self)
    cdef uint64_t _digest(self, list held, list waiting) except 0


cdef Tickets tickets_of(Host host, size_t index)
cdef bint is_granted(const Ticket* ticket) noexcept
cdef void grant(const Ticket* ticket) noexcept
cdef bint return_ticket(Host host, Ticket* ticket) noexcept
