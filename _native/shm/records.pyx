"""Gives each rule, limiter and breaker a record in host memory, for its counters and its state.

Records are found by name, so workers agree however their rules are ordered. A process holds a
shared lock on each record that it uses. When all are taken, the one unused for longest is evicted,
so deploys never use them up. A live worker's is evicted only if every record is locked, and every
use checks for that. Slots do not depend on the record, nor do buckets until a reset.

Two workers may evict records for one name at once. So each writes a placeholder first, as for a
key in table.pyx. It then cancels any other placeholder, or its own if the name has a record.
"""

cimport cython
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_RDLCK, F_UNLCK, F_WRLCK

from ..base.atomics cimport add, load, store, swap
from ..base.clock cimport NEVER, SECOND, read_clock
from ..base.keyhash cimport hash_text
from .layout cimport COUNTERS, LABEL_BYTES, RECORDS, REFUSED, TALLIES, Circuit, Memory
from .locks cimport lock_record
from .mapping cimport record_is_locked
from ..base.siphash cimport Secret, rehash

from urllib.parse import quote

from ..base.refusals import CAUSES

MAX_NAMES = 1000
MAX_RECORDS = RECORDS
cdef dict CAUSE_NUMBERS = {cause: number for number, cause in enumerate(CAUSES)}
cdef bytes END = b"\xff"  # of a label: it is in no UTF-8
cdef uint64_t REPORTED_FOR = 3600 * SECOND  # after a process was last seen using the name


cdef size_t _find(Memory* memory, uint64_t digest) noexcept:
    """The index of the name's record, or RECORDS."""
    cdef size_t i
    for i in range(RECORDS):
        if load(&memory.names[i]) == digest:
            return i
    return RECORDS


cdef uint64_t _age(Memory* memory, size_t index, uint64_t now) noexcept:
    cdef uint64_t then = load(&memory.last_used[index])
    return now - then if then <= now else NEVER if then > 2 * now else 0


cdef bint _is_in_use(Host host, size_t index, uint64_t now) noexcept:
    """Whether any process uses a record. A yes resets its age, to save system calls next time."""
    if not (host.holders[index] or record_is_locked(&host.mapping, index)):
        return False
    store(&host.memory.last_used[index], now)
    return True


cdef size_t _longest_unused(Host host, uint64_t now) noexcept:
    """The index of the record to evict, or RECORDS if all are in use."""
    cdef size_t i, found = RECORDS
    cdef uint64_t age, most = 0
    for i in range(RECORDS):
        age = _age(host.memory, i, now)
        if (found == RECORDS or age > most) and not _is_in_use(host, i, now):
            found, most = i, age
    return found


cdef void _clear(Memory* memory, size_t index) noexcept:
    cdef size_t stripe
    memset(&memory.circuits[index], 0, sizeof(Circuit))
    memset(memory.tallies[index], 0, sizeof(uint64_t) * <int>TALLIES)
    store(&memory.generations[index], 0)
    store(&memory.latencies[index], 0)
    for stripe in range(STRIPES):
        memset(memory.counters[stripe][index], 0, sizeof(uint64_t) * <int>COUNTERS)


cdef bint _is_only_placeholder(Memory* memory, uint64_t digest, size_t own) noexcept:
    cdef size_t i
    for i in range(RECORDS):
        if i != own and load(&memory.names[i]) | 1 == digest:
            if not swap(&memory.names[i], digest - 1, VACANT):
                return False
    return True


def retire_names(Attachment attachment not None):
    """Stop reporting the names that no process has used for a while. Their state stays."""
    cdef Host host = attachment.host
    cdef uint64_t name, now = read_clock(attachment.clock)
    cdef size_t i
    for i in range(RECORDS):
        name = load(&host.memory.reported[i])
        if name and _age(host.memory, i, now) > REPORTED_FOR and not _is_in_use(host, i, now):
            # A process that began to use it meanwhile may have stored the name before our swap.
            if swap(&host.memory.reported[i], name, 0) and _is_in_use(host, i, now):
                swap(&host.memory.reported[i], 0, name)


cdef uint64_t _hash_name(Secret* secret, str kind, str name) noexcept:
    return hash_text(secret, hash_text(secret, 0, kind), name)


cdef uint64_t name_digest(Host host, str kind, str name) noexcept:
    return _hash_name(&host.secret, kind, name) | 1


cdef str name_at(Host host, size_t index, str kind):
    """The name of the record at `index`, or None if it is not of this kind."""
    cdef bytes label = host.memory.labels[index][:LABEL_BYTES]
    cdef str name = label.partition(END)[0].decode("utf-8", "replace").partition(":")[2]
    return name if name_digest(host, kind, name) == host.memory.names[index] else None


cdef int count_refusal(Record record, object refusal) except -1:
    count(record, REFUSED)
    tally(record, CAUSE_NUMBERS[refusal.cause])
    return 0


def key_segment(name):
    """Quote a name for a Redis key, so that it has no separator, hash tag or wildcard."""
    return quote(name, safe="").encode()


@cython.final
@cython.no_gc_clear
cdef class Record:
    """This process's handle on a named record."""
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

    def __dealloc__(self):
        self.unlock()

    cdef void register(self) noexcept:
        cdef Memory* memory = self.host.memory
        cdef uint64_t now = read_clock(self.attachment.clock)
        cdef size_t index
        while not self.is_holder or load(&memory.names[self.index]) != self.digest:
            index = _find(memory, self.digest)
            if index == RECORDS:
                self._place(now)
            elif not self._lock(index, F_RDLCK):  # another process is evicting it, and may stall
                swap(&memory.names[index], self.digest, VACANT)
        store(&memory.last_used[self.index], now)
        memcpy(memory.labels[self.index], <const char*>self.label, len(self.label))
        if self.is_reported:
            store(&memory.reported[self.index], self.digest)
        add(&memory.control.changes, 1)

    cdef bint _lock(self, size_t index, short kind) noexcept:
        self.unlock()
        if lock_record(&self.host.mapping.locks, index, kind):
            self.index, self.is_holder = index, True
            self.host.holders[index] += 1
        return self.is_holder

    cdef void unlock(self) noexcept:
        if self.is_holder:
            self.is_holder = False
            self.host.holders[self.index] -= 1
            if self.host.holders[self.index] == 0:
                lock_record(&self.host.mapping.locks, self.index, F_UNLCK)

    cdef void _place(self, uint64_t now) noexcept:
        """Try once to give the name a record: an empty one, or else one that is evicted."""
        cdef Memory* memory = self.host.memory
        cdef uint64_t name, placeholder = self.digest - 1
        cdef size_t index
        cdef short kind = F_WRLCK  # proves that no other process uses it, and keeps them out
        for index in range(RECORDS):
            if load(&memory.names[index]) == 0 and swap(&memory.names[index], 0, self.digest):
                store(&memory.last_used[index], now)
            if load(&memory.names[index]) == self.digest:
                return
        index = _longest_unused(self.host, now)
        if index == RECORDS:  # evict at random, so that busy names stop evicting each other
            index, kind = rehash(self.digest, read_clock(NULL)) % RECORDS, F_RDLCK
        if not self._lock(index, kind):
            return
        name = load(&memory.names[index])
        if name != self.digest and swap(&memory.names[index], name, placeholder):
            _clear(memory, index)
        lock_record(&self.host.mapping.locks, index, F_RDLCK)
        swap(&memory.names[index], placeholder,
             self.digest if _is_only_placeholder(memory, self.digest, index) else VACANT)

    def hold(self):
        """Register again if this name has been evicted."""
        index_of(self)

    def report_to_all(self):
        """Make every worker report this name, even one whose own code never uses it."""
        self.is_reported = True
        store(&self.host.memory.reported[index_of(self)], self.digest)

    def refill(self):
        """Give every key a full bucket on this host."""
        add(&self.host.memory.generations[index_of(self)], 0x9E3779B97F4A7C15ULL)
