"""Allocates and evicts the records of the breakers that outbound calls create for upstreams.

URLs may come from clients, as a webhook's does, so these records are a cache: no process locks one,
and past MAX_UPSTREAMS the least used is evicted. A record that is locked belongs to a breaker that
some worker's code has named.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memchr, memcmp

from ..base.atomics cimport load_relaxed, load, store, swap
from ..base.clock cimport NEVER, SECOND, read_clock
from ..shm.host cimport Attachment, Host
from ..shm.layout cimport FLAGS_MASK, LABEL_BYTES, RECORDS, REFUSED, SERVED, STRIPES
from ..shm.mapping cimport record_is_locked
from ..shm.records cimport VACANT, Record, index_of, name_at, name_digest
from ..shm.slots cimport slots_in_use

MAX_UPSTREAMS = 500

cdef uint64_t CREDIT = 60 * SECOND  # for each doubling of an upstream's calls
cdef uint64_t OPEN_FOR = 600 * SECOND  # an idle breaker that is not closed is safe for this long


cdef struct Candidate:
    size_t index
    uint64_t digest, rank


cdef bint _looks_like_upstream(const char* label) noexcept:
    """Test the label for "://". Far cheaper than `name_at`, which also verifies its hash."""
    cdef const char* colon = <const char*>memchr(label + 8, ord(":"), LABEL_BYTES - 10)
    return (memcmp(label, b"breaker:", 8) == 0 and colon != NULL and memcmp(colon, b"://", 3) == 0
            and memchr(label, 0xFF, colon - label) == NULL)


cdef uint64_t _eviction_rank(Host host, size_t index, uint64_t now) noexcept:
    """Return the last use plus credit for calls, so that a flood of new hosts evicts its own first.
    """
    cdef uint64_t used = load(&host.memory.last_used[index]), calls = 0
    cdef size_t stripe
    if used > now + SECOND:  # corrupt
        used = 0
    if load(&host.memory.circuits[index].state.head) & FLAGS_MASK and now < used + OPEN_FOR:
        return NEVER
    for stripe in range(STRIPES):
        calls += host.memory.counters[stripe][index][<int>SERVED]
        calls += host.memory.counters[stripe][index][<int>REFUSED]
    while calls > 1:
        calls >>= 1
        used += CREDIT
    return used


def make_room(Attachment attachment not None, str name not None):
    """Evict so that `name` can have a record. False if all others are open, in flight or named."""
    cdef Host host = attachment.host
    cdef uint64_t digest = name_digest(host, "breaker", name), now = read_clock(attachment.clock)
    cdef Candidate candidates[RECORDS]
    cdef Candidate victim
    cdef size_t i, least, size = 0
    cdef Py_ssize_t excess
    for i in range(RECORDS):
        if load_relaxed(&host.memory.names[i]) == digest:
            return True
    for i in range(RECORDS):
        digest = load_relaxed(&host.memory.names[i])
        if digest & 1 and _looks_like_upstream(host.memory.labels[i]):
            candidates[size] = Candidate(i, digest, _eviction_rank(host, i, now))
            size += 1
    excess = size + 1 - MAX_UPSTREAMS
    while excess > 0 and size:
        least = 0
        for i in range(1, size):
            if candidates[i].rank < candidates[least].rank:
                least = i
        size -= 1
        victim = candidates[least]
        candidates[least] = candidates[size]
        if host.holders[victim.index] or record_is_locked(&host.mapping, victim.index):
            excess -= 1
        elif victim.rank != NEVER and not slots_in_use(host, victim.digest):
            excess -= 1
            if (name_at(host, victim.index, "breaker") is not None
                    and swap(&host.memory.names[victim.index], victim.digest, VACANT)):
                store(&host.memory.last_used[victim.index], 0)  # so that it is reused first
    return excess <= 0


def has_record(Record record not None):
    """Whether the record has not been evicted. Also drops the lock taken if it was reallocated."""
    record.unlock()
    return load(&record.host.memory.names[record.index]) == record.digest


def note_use(Record record not None):
    cdef size_t index = index_of(record)
    record.unlock()
    store(&record.host.memory.last_used[index], read_clock(record.attachment.clock))
    store(&record.host.memory.reported[index], record.digest)  # so that every worker reports it
