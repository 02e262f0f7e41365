"""`Host` is a process's mapping of a state file, and `Attachment` is one guard's use of a host."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcpy, memset
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport geteuid

from ..base.atomics cimport Pair, add, load, load_pair, load_relaxed, store, swap, swap_pair
from ..base.clock cimport MILLISECOND, read_clock
from .layout cimport (
    COUNTERS, EPOCH_SHIFT, FORCED, HEADER_BYTES, RECORDS, SLOT_CELLS, STRIPES, TICKETS, WAYS,
    WORKER_ID_MASK, Circuit, Extension, KeySet, extension_at, keep_file,
)
from .liveness cimport release_worker_id, take_worker_id, worker_lives
from .locks cimport FREE, descriptor, set_mark, test_mark, use_file
from .mapping cimport attach, detach, move_to, unmap
from ..base.siphash cimport secret_from, siphash
from .table cimport copy_entries

LAYOUT = 1
HEADER_SIZE = HEADER_BYTES


cdef uint64_t _sets_per_half(uint64_t max_keys) noexcept:
    # Three entries for two keys: at that load a key almost never finds both of its sets full.
    return max(<uint64_t>2, max_keys * 3 // (4 * WAYS))


cdef void _refill(Table* table) noexcept:
    """Refill every bucket. Entries keep their keys, since a search stops at the first blank one."""
    cdef Pair* entry
    cdef Pair seen
    cdef size_t i, way
    for i in range(2 * table.half):
        for way in range(WAYS):
            entry = &table.sets[i].entries[way]
            if entry.head == 0:
                break
            while entry.tail:
                seen = load_pair(entry)
                if swap_pair(entry, seen, seen.head, 0):
                    break


cdef void _close(Circuit* circuit, bint keep_forced) noexcept:
    """Close a breaker in a new epoch, which discards its history and its calls in flight."""
    cdef Pair seen = load_pair(&circuit.state)
    while not (keep_forced and seen.head & FORCED or swap_pair(
            &circuit.state, seen, ((seen.head >> EPOCH_SHIFT) + 1) << EPOCH_SHIFT, 0)):
        seen = load_pair(&circuit.state)
    while not swap_pair(&circuit.budget, load_pair(&circuit.budget), 0, 0):
        pass


def file_size(uint64_t max_keys):
    """The bytes up to the end of the key sets."""
    return sizeof(Memory) + 2 * _sets_per_half(max_keys) * sizeof(KeySet)


def file_length(uint64_t max_keys):
    """The bytes up to the end of the extension, holes included."""
    return extension_at(file_size(max_keys)) + sizeof(Extension)


def space_needed(uint64_t max_keys):
    return file_size(max_keys) + sizeof(Extension)


@cython.final
@cython.no_gc  # the collector would drop weak references to it before its locks go
cdef class Host:
    """One mapped state file, shared by the guards of this process that name it."""

    def __init__(self, int fd, bytes header not None, uint64_t max_keys, bytes secret not None,
                 bytes path not None=b""):
        """On success the host owns `fd`. `path` is absolute, and serves to reopen the file."""
        self.path = path
        self.logins = {}
        self.holders = self.mapping.locks.holders
        self.secret = secret_from(secret)
        self.wait_queues = {}
        header = header.ljust(HEADER_BYTES, b"\0")
        attach(&self.mapping, fd, path, file_size(max_keys), header)
        self.memory = self.table.memory = self.mapping.memory
        self.extension = <Extension*>(<char*>self.memory + extension_at(self.mapping.size))
        self.table.extension = self.extension
        self.table.mapping = &self.mapping
        self.table.sets = <KeySet*>(self.memory + 1)
        self.table.half = _sets_per_half(max_keys)
        self.table.max_keys = max_keys
        keep_file(self.memory, read_clock(NULL))

    def __del__(self):
        # This runs before weak references are cleared. After that another thread may open the
        # file again, and closing our descriptor would drop that thread's locks.
        self.detach()

    def __dealloc__(self):
        unmap(&self.mapping)

    @property
    def max_keys(self):
        return self.table.max_keys

    @property
    def evictions(self):
        return load(&self.memory.evictions)

    @property
    def resets(self):
        return load(&self.memory.load.resets)

    def idle_for(self, uint64_t interval):
        """The nanoseconds since any worker made a decision, or had a semaphore's ticket.

        One worker looks for all. After a change, none does for `interval`.
        """
        cdef Extension* shared = self.extension
        cdef uint64_t looked_at = load(&shared.looked_at), active_at = load(&shared.active_at)
        cdef uint64_t now = read_clock(NULL), decisions
        if (now - active_at > interval and now - looked_at > min(interval, 50 * MILLISECOND)
                and swap(&shared.looked_at, looked_at, now)):
            decisions = self.decisions()
            if decisions != load(&shared.decisions) or self.clear_tickets(True):
                store(&shared.decisions, decisions)
                store(&shared.active_at, now)
                return 0
        return now - active_at

    cdef uint64_t decisions(self) noexcept:
        """A number that changes whenever a worker decides on a request or a call."""
        cdef uint64_t total = 0
        cdef size_t index, stripe, i
        for stripe in range(STRIPES):
            for i in range(8):
                total += load_relaxed(&self.memory.requests[stripe][i])
        for index in range(RECORDS):
            for stripe in range(STRIPES if self.memory.names[index] else 0):
                for i in range(<int>COUNTERS):
                    total += load_relaxed(&self.memory.counters[stripe][index][i])
        return total

    @property
    def identity(self):
        """This host's id in the fleet. It lasts as long as the file."""
        return siphash(self.secret.k0, ~self.secret.k1, NULL, 0)

    @property
    def attached(self):
        return self.mapping.is_attached

    @property
    def owner(self):
        """The uid of the file's owner."""
        cdef struct_stat status
        return status.st_uid if fstat(descriptor(&self.mapping.locks), &status) == 0 else geteuid()

    def use(self):
        """Keep the file from being removed or resized, whatever descriptors are closed."""
        use_file(&self.mapping.locks)

    def mark(self, uint64_t number):
        """Lock a number of up to 56 bits, until this process and its forks have detached."""
        set_mark(&self.mapping.locks, number)

    def is_marked(self, uint64_t number):
        return test_mark(&self.mapping.locks, number) != FREE

    def detach(self):
        release_worker_id(&self.mapping)
        detach(&self.mapping)
        self.logins = {}

    def inherit(self, Host old not None, uint64_t now):
        """Copy all state from a file of another size. No other process may be using either."""
        memcpy(<char*>self.memory + HEADER_BYTES, <char*>old.memory + HEADER_BYTES,
               sizeof(Memory) - HEADER_BYTES)
        memcpy(self.extension, old.extension, sizeof(Extension))
        copy_entries(&self.table, &old.table, now)

    def reset(self, bint keep_forced=False):
        """Refill the buckets, close the breakers and zero the counters. Safe under load.

        `keep_forced` is for overrides that stay in the live config: they must not lapse meanwhile.
        """
        cdef size_t index, stripe
        if load(&self.memory.last_insert):
            _refill(&self.table)
        memset(self.extension.last_plans, 0, sizeof(self.extension.last_plans))
        memset(self.extension.lowest_plans, 0, sizeof(self.extension.lowest_plans))
        for index in range(RECORDS):
            if self.memory.names[index]:
                _close(&self.memory.circuits[index], keep_forced)
                for stripe in range(STRIPES):
                    memset(self.memory.counters[stripe][index], 0, sizeof(uint64_t) * <int>COUNTERS)
        memset(self.memory.tallies, 0, sizeof(self.memory.tallies))
        memset(self.memory.latencies, 0, sizeof(self.memory.latencies))
        memset(self.memory.requests, 0, sizeof(self.memory.requests))
        memset(self.memory.queueing, 0, sizeof(self.memory.queueing))
        store(&self.memory.evictions, 0)
        store(&self.memory.redis.calls, 0)
        store(&self.memory.redis.outages, 0)
        store(&self.extension.redis_timeouts, 0)
        memset(self.extension.intakes, 0, sizeof(self.extension.intakes))
        memset(self.extension.clients, 0, sizeof(self.extension.clients))
        for index in range(2):
            store(&self.extension.top_keys[index].period, 0)
        add(&self.memory.load.resets, 1)
        add(&self.memory.control.changes, 1)

    def free_slots(self):
        """Free every slot, even of requests in flight: until they end, a cap may be exceeded."""
        cdef size_t i
        for i in range(SLOT_CELLS):
            if self.memory.slots[i]:
                store(&self.memory.slots[i], 0)
        self.clear_tickets(False)

    def move(self, int fd, bytes path not None):
        """Switch to an empty file of the same size. On success the host owns the descriptor.

        The addresses do not change, so every object that uses this host switches too.
        """
        cdef uint64_t last_worker_id = load(&self.memory.last_worker_id)
        move_to(&self.mapping, fd, path)
        self.path = path
        # The next worker id must differ from ours: that is how `refresh` knows to start again.
        store(&self.memory.last_worker_id, last_worker_id)

    cdef uint64_t join(self) noexcept:
        """Take a worker id. Dead workers' slots are reaped first: one may have had the same id."""
        self.reap_slots()
        self.mapping.worker_id = take_worker_id(&self.mapping)
        self.wait_queues = {}  # any waiters are the parent process's
        return self.mapping.worker_id

    cdef void reap_slots(self) noexcept:
        """Clear every slot and ticket that no live process owns."""
        cdef uint64_t cell
        cdef size_t i
        for i in range(SLOT_CELLS):
            cell = self.memory.slots[i]
            if cell and not self.is_alive(cell & WORKER_ID_MASK):
                swap(&self.memory.slots[i], cell, 0)
        self.clear_tickets(True)

    cdef bint clear_tickets(self, bint keeps_living) noexcept:
        """Clear the tickets of dead workers, or of all. Return whether any are left."""
        cdef bint has_any = False
        cdef Pair seen
        cdef size_t i
        for i in range(min(load(&self.extension.ticket_reach), <uint64_t>TICKETS)):
            if self.extension.tickets[i].head:
                seen = load_pair(&self.extension.tickets[i])
                if keeps_living and self.is_alive(seen.head & WORKER_ID_MASK):
                    has_any = True
                else:
                    swap_pair(&self.extension.tickets[i], seen, 0, 0)
        return has_any

    cdef bint is_alive(self, uint64_t worker_id) noexcept:
        """Whether a worker lives. That takes a system call, so a yes is cached for 50 real ms."""
        cdef LivenessCheck* check = &self.liveness_cache[worker_id % LIVENESS_CACHE]
        cdef uint64_t now
        if worker_id == self.mapping.worker_id:
            return worker_id != 0
        now = read_clock(NULL)
        if check.worker_id == worker_id and now - check.at < 50 * MILLISECOND:
            return True
        if not worker_lives(&self.mapping, worker_id):
            return False
        check.worker_id = worker_id
        check.at = now
        return True


@cython.final
cdef class Attachment:
    """What the parts of one guard share: its host, its clock and whether it is enabled."""

    def __init__(self, Host host not None, injected, bint enabled):
        self.host = host
        self.secret = host.secret
        self.enabled = enabled
        host.users += 1
        self.use_clock(injected)

    def use_clock(self, injected):
        """Follow an injected clock, or with None the system's.

        A request's deadline may still read the clock that is replaced: keep that one alive.
        """
        if self.clock != NULL:
            self.clock = NULL
            PyBuffer_Release(&self.injected)
        if injected is not None:
            PyObject_GetBuffer(injected, &self.injected, PyBUF_SIMPLE)
            self.clock = <Clock>self.injected.buf

    def __dealloc__(self):
        if self.clock != NULL:
            PyBuffer_Release(&self.injected)

    cdef int catch_up(self) except -1:
        """Call the hooks that are due. Other threads carry on meanwhile, with the old config."""
        cdef uint64_t config_version = load(&self.host.memory.control.config_version)
        cdef bint is_new = self.started != own_worker_id(self.host)
        cdef bint changed = self.config_version != config_version
        self.started, self.config_version = own_worker_id(self.host), config_version
        if (changed or is_new) and self.on_config_change is not None and self.enabled:
            self.on_config_change()
        if is_new and self.on_start is not None and self.enabled:
            self.on_start()
        return 0

    def refresh(self):
        refresh(self)

    def refresh_next_time(self):
        """Make the next decision call `on_config_change` and `on_start` again, after a failure."""
        self.started = 0

    def join_fleet(self, bytes prefix not None, bytes secret not None):
        """Hash keys as the other hosts do, and name them in Redis with this prefix."""
        self.prefix = prefix
        self.secret = secret_from(secret)

    @property
    def is_real_time(self):
        return self.clock == NULL

    def now(self):
        return read_clock(self.clock)

    def close(self):
        self.enabled = False
        if not self.closed:
            self.closed = True
            self.host.users -= 1
            if self.host.users == 0:
                self.host.detach()
