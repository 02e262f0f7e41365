from libc.stdint cimport uint64_t

from .host cimport Host


cdef struct Slot:
    uint64_t* cell  # NULL when nothing is held
    uint64_t mark  # the cell's tag and ticket


cdef bint take_slot(Host host, uint64_t resource, uint64_t limit, Slot* slot) noexcept
cdef void release_slot(Host host, Slot* slot) noexcept
cdef uint64_t slots_in_use(Host host, uint64_t resource) noexcept
