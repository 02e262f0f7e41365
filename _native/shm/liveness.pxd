from libc.stdint cimport uint64_t

from .mapping cimport Mapping


cdef uint64_t take_ticket(Mapping* mapping) noexcept
cdef void return_ticket(Mapping* mapping) noexcept
cdef bint ticket_is_held(Mapping* mapping, uint64_t ticket) noexcept
