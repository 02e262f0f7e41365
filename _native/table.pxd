from libc.stdint cimport uint64_t

from .atomics cimport Pair
from .layout cimport KeySet, Memory


cdef struct Table:
    Memory* memory
    KeySet* sets
    uint64_t half  # sets in each half of the table
    uint64_t max_keys


cdef struct Place:
    KeySet* keys
    size_t way
    Pair seen


cdef bint find(Table* table, uint64_t digest, Place* place) noexcept nogil
cdef bint insert(Table* table, uint64_t digest, Pair entry, uint64_t now) noexcept nogil
cdef void note_refusal(Place* place, uint64_t digest, uint64_t now) noexcept nogil
cdef uint64_t count_entries(Table* table, uint64_t now) noexcept nogil
cdef void copy_entries(Table* table, Table* old, uint64_t now) noexcept nogil
