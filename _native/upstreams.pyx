"""Places in host memory for the breakers that outbound calls make for their upstreams.

URLs may come from clients, as a webhook's does, so these places are lent: no process locks one,
and past MAX_UPSTREAMS the least used is freed. A place that is locked belongs to a breaker that
some worker's code has named.
"""

from libc.stdint cimport uint64_t

from .atomics cimport load, store, swap
from .clock cimport NEVER, SECOND, read_clock
from .host cimport Attachment, Host
from .layout cimport RECORDS, REFUSED, SERVED, STRIPES
from .mapping cimport record_is_locked
from .records cimport NAMELESS, Record, index_of, name_at, name_digest
from .slots cimport slots_in_use
from .voting cimport FLAGS_MASK

MAX_UPSTREAMS = 500

cdef uint64_t CREDIT = 60 * SECOND  # for each doubling of an upstream's calls
cdef uint64_t OPEN_FOR = 600 * SECOND  # after its last call, a breaker that is not closed stays


cdef uint64_t _worth(Host host, size_t index, uint64_t now) noexcept:
    """Its last use, put off by its calls: so a flood of new hosts displaces only its own."""
    cdef uint64_t used = load(&host.memory.named_at[index]), calls = 0
    cdef size_t stripe
    if used > now + SECOND:  # junk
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
    """False if this upstream has no place, and every other is open, in flight or named."""
    cdef Host host = attachment.host
    cdef uint64_t digest = name_digest(host, "breaker", name), now = read_clock(attachment.clock)
    cdef uint64_t worth
    cdef size_t index
    cdef list places = []
    for index in range(RECORDS):
        if load(&host.memory.names[index]) == digest:
            return True
    for index in range(RECORDS):
        digest = load(&host.memory.names[index])
        if digest & 1 and "://" in (name_at(host, index, "breaker") or ""):
            places.append((_worth(host, index, now), index, digest))
    excess = len(places) + 1 - MAX_UPSTREAMS
    for worth, index, digest in sorted(places):
        if excess <= 0:
            break
        if host.holders[index] or record_is_locked(&host.mapping, index):
            excess -= 1
        elif worth != NEVER and not slots_in_use(host, digest):
            excess -= 1
            if swap(&host.memory.names[index], digest, NAMELESS):
                store(&host.memory.named_at[index], 0)  # so it is the first to be given out
    return excess <= 0


def has_place(Record record not None):
    """Whether it is where it was. A record that has had to find a new place unlocks it here."""
    record._let_go()
    return load(&record.host.memory.names[record.index]) == record.digest


def note_use(Record record not None):
    cdef size_t index = index_of(record)
    record._let_go()
    store(&record.host.memory.named_at[index], read_clock(record.attachment.clock))
    store(&record.host.memory.in_code[index], record.digest)  # so that every worker reports it
