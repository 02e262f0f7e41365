cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport add
from .host cimport Attachment, Host, own_worker_id
from .layout cimport STRIPES, Counter, RequestOutcome
from ..base.siphash cimport siphash


cdef enum:
    VACANT = 2  # a vacated record. A name's digest is odd, and its placeholder is one less.


@cython.final
@cython.no_gc_clear  # `__dealloc__` needs the host
cdef class Record:
    cdef readonly Attachment attachment
    cdef Host host
    cdef readonly str name
    cdef uint64_t digest
    cdef uint64_t seed  # for hashing its keys
    cdef bytes prefix  # of its keys' names in Redis; None without Redis
    cdef bytes label
    cdef size_t index
    cdef bint is_holder, is_reported

    cdef void register(self) noexcept
    cdef bint _lock(self, size_t index, short kind) noexcept
    cdef void unlock(self) noexcept
    cdef void _place(self, uint64_t now) noexcept


cdef uint64_t name_digest(Host host, str kind, str name) noexcept
cdef str name_at(Host host, size_t index, str kind)
cdef int count_refusal(Record record, object refusal) except -1


cdef inline size_t index_of(Record record) noexcept:
    if record.host.memory.names[record.index] != record.digest:
        record.register()
    return record.index


cdef inline uint64_t host_digest(Record record, uint64_t key) noexcept:
    """A key's hash in the host's tables. A fleet's hashes are no secret, so they are rehashed."""
    if record.prefix is None:
        return key
    return siphash(record.host.secret.k0, record.host.secret.k1, &key, sizeof(key))


cdef inline void count(Record record, Counter counter) noexcept:
    cdef size_t stripe = own_worker_id(record.host) % STRIPES
    add(&record.host.memory.counters[stripe][index_of(record)][<int>counter], 1)


cdef inline void tally(Record record, size_t which) noexcept:
    add(&record.host.memory.tallies[index_of(record)][which], 1)


cdef inline void count_request(Host host, RequestOutcome outcome) noexcept:
    add(&host.memory.requests[own_worker_id(host) % STRIPES][<int>outcome], 1)


cdef inline uint64_t generation_of(Record record) noexcept:
    """A salt for the record's keys. A reset changes it, since no bucket names its record."""
    return record.host.memory.generations[index_of(record)]
