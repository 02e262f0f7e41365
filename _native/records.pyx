"""Gives each rule, limiter and breaker a place in host memory, for its counters and its state.

Places are found by name, so workers agree however their rules are ordered. When all are taken,
the name that was registered longest ago gives way, so deploys never use them up. Every use checks
that the place is still its own. Slots do not depend on it, nor do buckets until a reset.
"""

cimport cython
from libc.string cimport memcpy, memset

from .atomics cimport add, load, store, swap
from .clock cimport NEVER, read_clock
from .keyhash cimport hash_text
from .layout cimport COUNTERS, LABEL_BYTES, RECORDS, REFUSED, TALLIES, Circuit, Memory
from .siphash cimport Secret

from .refusals import CAUSES

MAX_NAMES = 1000
cdef dict CAUSE_NUMBERS = {cause: number for number, cause in enumerate(CAUSES)}
cdef bytes END = b"\xff"  # of a label: it is in no UTF-8

cdef enum:
    CLEARING = 2  # real names are odd


cdef size_t _find(Memory* memory, uint64_t digest) noexcept:
    """The name's place, or RECORDS. If a race has given it two, all agree on the first."""
    cdef size_t i, found = RECORDS
    for i in range(RECORDS):
        if load(&memory.names[i]) == digest:
            if found == RECORDS:
                found = i
            else:
                swap(&memory.names[i], digest, CLEARING)
    return found


cdef void _place(Memory* memory, uint64_t digest, uint64_t now) noexcept:
    cdef size_t i, oldest = 0
    cdef uint64_t name, age, most = 0, evicted = 0
    for i in range(RECORDS):
        name = load(&memory.names[i])
        if name == digest:
            return
        if name == 0:
            store(&memory.named_at[i], now)
            swap(&memory.names[i], 0, digest)
            return
        age = load(&memory.named_at[i])
        age = now - age if age <= now else NEVER if age > 2 * now else 0
        if age >= most:
            oldest, most, evicted = i, age, name
    store(&memory.named_at[oldest], now)
    if swap(&memory.names[oldest], evicted, CLEARING):
        memset(&memory.circuits[oldest], 0, sizeof(Circuit))
        memset(memory.tallies[oldest], 0, sizeof(uint64_t) * <int>TALLIES)
        store(&memory.generations[oldest], 0)
        for i in range(STRIPES):
            memset(memory.counters[i][oldest], 0, sizeof(uint64_t) * <int>COUNTERS)
        swap(&memory.names[oldest], CLEARING, digest)


cdef uint64_t _hash_name(Secret* secret, str kind, str name) noexcept:
    return hash_text(secret, hash_text(secret, 0, kind), name)


cdef uint64_t name_digest(Host host, str kind, str name) noexcept:
    return _hash_name(&host.secret, kind, name) | 1


cdef str name_at(Host host, size_t index, str kind):
    """The name that has this place, if it is one of this kind."""
    cdef bytes label = host.memory.labels[index][:LABEL_BYTES]
    cdef str name = label.partition(END)[0].decode("utf-8", "replace").partition(":")[2]
    return name if name_digest(host, kind, name) == host.memory.names[index] else None


cdef int count_refusal(Record record, object refusal) except -1:
    count(record, REFUSED)
    tally(record, CAUSE_NUMBERS[refusal.cause])
    return 0


def key_segment(name):
    """A name as it stands in a Redis key: with no separator, hash tag or wildcard."""
    from urllib.parse import quote

    return quote(name, safe="").encode()


@cython.final
cdef class Record:
    def __init__(self, Attachment attachment not None, str kind not None, name):
        self.attachment = attachment
        self.host = attachment.host
        self.name = name
        self.digest = name_digest(self.host, kind, self.name)
        self.label = f"{kind}:{name}".encode("utf-8")[:LABEL_BYTES - 1] + END
        self.seed = _hash_name(&attachment.secret, kind, self.name)
        if attachment.prefix is not None:
            self.prefix = b"%b%b:%b:" % (attachment.prefix, kind.encode(), key_segment(self.name))
        self.register()

    cdef void register(self) noexcept:
        cdef Memory* memory = self.host.memory
        cdef size_t index = _find(memory, self.digest)
        while index == RECORDS:
            _place(memory, self.digest, read_clock(NULL))
            index = _find(memory, self.digest)
        store(&memory.named_at[index], read_clock(NULL))
        memcpy(memory.labels[index], <const char*>self.label, len(self.label))
        add(&memory.board.news, 1)
        self.index = index

    def hold(self):
        """Take a place again, if it has lost its own."""
        index_of(self)

    def show_to_all(self):
        """Other workers report it from now on, though their own code may never name it."""
        store(&self.host.memory.in_code[index_of(self)], self.digest)

    def refill(self):
        """Give every key a full bucket on this host."""
        add(&self.host.memory.generations[index_of(self)], 0x9E3779B97F4A7C15ULL)
