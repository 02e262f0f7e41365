from libc.stdint cimport uint64_t

from .mapping cimport Mapping


cdef uint64_t take_worker_id(Mapping* mapping) noexcept
cdef void release_worker_id(Mapping* mapping) noexcept
cdef bint worker_lives(Mapping* mapping, uint64_t worker_id) noexcept
