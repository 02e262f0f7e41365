cimport cython
from libc.stdint cimport uint64_t

from .atomics cimport add
from .host cimport Attachment, Host, own_ticket
from .layout cimport STRIPES, Counter


@cython.final
cdef class Record:
    cdef readonly Attachment attachment
    cdef Host host
    cdef readonly str name
    cdef uint64_t digest
    cdef size_t index

    cdef void register(self) noexcept


cdef inline size_t index_of(Record record) noexcept:
    if record.host.memory.names[record.index] != record.digest:
        record.register()
    return record.index


cdef inline void count(Record record, Counter counter) noexcept:
    cdef size_t stripe = own_ticket(record.host) % STRIPES
    add(&record.host.memory.counters[stripe][index_of(record)][<int>counter], 1)
