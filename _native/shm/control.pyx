"""The control block, where a host's workers share live config, the manifest, a leader and votes.

The live config and the manifest vary in length, so each has 8 regions past the key sets, and the
blocks have 8 past the extension. Its version word,  sequence number:40 length:24,  says which one
is current. A writer locks and fills another region, then swaps that word.
"""

cimport cython
from libc.errno cimport EFBIG
from libc.stdint cimport uint64_t
from posix.fcntl cimport F_UNLCK, F_WRLCK

from ..base.atomics cimport Pair, add, load, load_pair, store, swap, swap_pair
from ..base.clock cimport NEVER, SECOND, read_clock
from .host cimport Host, own_worker_id
from .layout cimport (
    NEW_RELEASE_BIT, RECORDS, VOTING, WORKER_ID_MASK, Circuit, Control, raise_to,
)
from .locks cimport descriptor, lock_region
from .mapping cimport blocks_at, read_at, write_at
from .records cimport name_at


cdef enum:
    REGIONS = 8
    REGION_BYTES = 1 << 21
    SMALL_REGION_BYTES = 1 << 12  # for a manifest that fits, so that it does not lengthen the file

cdef uint64_t LEADER_TIMEOUT = 3 * SECOND  # with no heartbeat, a live leader counts as frozen


@cython.final
cdef class ControlBlock:
    cdef readonly Host host
    cdef Control* control

    def __init__(self, Host host not None):
        self.host = host
        self.control = &host.memory.control

    cdef uint64_t _region(self, uint64_t* word, uint64_t version) noexcept:
        """The file offset of this version of the live config, the manifest or the blocks."""
        cdef uint64_t number = (version >> 24) % REGIONS
        if word == &self.host.extension.blocks_version:
            return blocks_at(self.host.mapping.size) + number * REGION_BYTES
        if word == &self.control.manifest:
            if version % REGION_BYTES < SMALL_REGION_BYTES:
                return self.host.mapping.size + number * SMALL_REGION_BYTES
            number += REGIONS
        return self.host.mapping.size + REGIONS * SMALL_REGION_BYTES + number * REGION_BYTES

    cdef tuple _read(self, uint64_t* word):
        cdef uint64_t version = load(word)
        while version:
            data = read_at(&self.host.mapping, self._region(word, version), version % REGION_BYTES)
            if load(word) == version:  # otherwise a writer may have reused the region meanwhile
                return version, data
            version = load(word)
        return 0, b""

    cdef bint _lock_region(self, uint64_t version, short kind) noexcept:
        return lock_region(&self.host.mapping.locks, (version >> 24) % REGIONS, kind)

    cdef uint64_t _replace(self, uint64_t* word, uint64_t old, bytes data) except? 0:
        """Return the new version, or 0 if another writer came first."""
        cdef uint64_t version = old
        cdef Py_ssize_t size = len(data)
        if size >= REGION_BYTES:
            raise OSError(EFBIG, "there is no room for over 2 MB")
        while self._region(word, version) == self._region(word, old):
            version = add(&self.control.sequence, 1) << 24 | <uint64_t>size
        # Only the lock's holder may make a region current. The GIL excludes our other threads.
        if not self._lock_region(version, F_WRLCK):
            return 0
        try:
            if load(word) != old:
                return 0
            write_at(&self.host.mapping, self._region(word, version), data)
            if word != &self.control.manifest:
                raise_to(&self.host.memory.keep_until, NEVER)
            return version if swap(word, old, version) else 0
        finally:
            self._lock_region(version, F_UNLCK)

    def read_live_config(self):
        """The live config's version and bytes."""
        return self._read(&self.control.config_version)

    def replace_live_config(self, uint64_t old, bytes data not None):
        """Replace version `old`. False if it is not current, or another writer has the region.

        Raises ``OSError``, changing nothing, if the file system is full.
        """
        if not self._replace(&self.control.config_version, old, data):
            return False
        add(&self.control.changes, 1)
        return True

    def read_blocks(self):
        return self._read(&self.host.extension.blocks_version)

    def replace_blocks(self, uint64_t old, bytes data not None):
        """Like `replace_live_config`, but it returns the new version, or 0."""
        cdef uint64_t version = self._replace(&self.host.extension.blocks_version, old, data)
        if version:
            add(&self.control.changes, 1)
        return version

    def read_manifest(self):
        return self._read(&self.control.manifest)

    def replace_manifest(self, uint64_t old, bytes data not None):
        return self._replace(&self.control.manifest, old, data) != 0

    def erase_old_manifests(self):
        """Zero every manifest but the current one: those of release 0.1 may hold a login."""
        cdef uint64_t number
        if descriptor(&self.host.mapping.locks) < 0:  # unlocked, it might erase a write in progress
            return
        for number in range(REGIONS):
            if self._lock_region(number << 24, F_WRLCK):
                try:
                    self._erase(number << 24, SMALL_REGION_BYTES - 1)
                    self._erase(number << 24 | SMALL_REGION_BYTES, REGION_BYTES)
                finally:
                    self._lock_region(number << 24, F_UNLCK)

    cdef int _erase(self, uint64_t version, size_t capacity) except -1:
        cdef uint64_t current = load(&self.control.manifest)
        cdef size_t start = self._region(&self.control.manifest, version), end = start + capacity
        if start == self._region(&self.control.manifest, current):
            start += current % REGION_BYTES
        # Compressed data has no long run of zeros. Holes are not written, so this takes no space.
        while start < end:
            data = read_at(&self.host.mapping, start, min(end - start, 4096)).rstrip(b"\0")
            if not data:
                break
            write_at(&self.host.mapping, start, bytes(len(data)))
            start += 4096
        return 0

    def announce(self, uint64_t checksum):
        """True for the one worker that should log that the rules with this checksum apply."""
        cdef uint64_t last = load(&self.control.announced)
        return last != checksum and swap(&self.control.announced, last, checksum)

    def lead(self, uint64_t number, bint replaces_release=False):
        """Become the host's elected worker, or stay so; False if another is.

        The number tells apart the guards of one process. Its bits above the lowest 32 are a rank:
        a candidate takes over from a leader with a higher one. Workers of release 0.1 have rank 0,
        and only a candidate that `replaces_release` takes over from them.
        """
        cdef uint64_t own = number << 20 | own_worker_id(self.host)
        cdef Pair seen = load_pair(&self.control.leader)
        cdef uint64_t now = read_clock(NULL)
        cdef bint outranks = number >> 32 < seen.head >> 52 or (
            replaces_release and not seen.head & NEW_RELEASE_BIT)
        if seen.head != own and not outranks and self._is_working(seen, now):
            return False
        if not swap_pair(&self.control.leader, seen, own, now):
            return False
        if seen.head != own:  # the previous leader's report may be long out of date
            store(&self.control.unavailable, 0)
        return True

    cdef bint _is_working(self, Pair leader, uint64_t now) except -1:
        return (now - leader.tail < LEADER_TIMEOUT
                and self.host.is_alive(leader.head & WORKER_ID_MASK))

    @property
    def has_leader(self):
        cdef Pair seen = load_pair(&self.control.leader)
        return self._is_working(seen, read_clock(NULL))

    def resign(self, uint64_t number):
        cdef Pair seen = load_pair(&self.control.leader)
        if seen.head == number << 20 | self.host.mapping.worker_id:
            swap_pair(&self.control.leader, seen, 0, 0)

    @property
    def changes(self):
        """The change counter: it rises with each new name, breaker transition and live config."""
        return load(&self.control.changes)

    def wake(self):
        """Have the elected worker sync, even if the host is idle."""
        add(&self.control.changes, 1)

    @property
    def hosts(self):
        return load(&self.control.hosts)

    @property
    def connected(self):
        return load(&self.control.connected_until) - read_clock(NULL) <= 60 * SECOND

    @property
    def unavailable(self):
        """Whether the elected worker has tried the fleet's store, and failed."""
        return load(&self.control.unavailable) != 0

    @property
    def source(self):
        """The store, root and revision that the live config came from: see reconciler.py."""
        cdef size_t i
        return [load(&self.control.source[i]) for i in range(5)]

    @source.setter
    def source(self, words):
        cdef uint64_t[5] new = words
        cdef size_t i
        for i in range(5):
            store(&self.control.source[i], new[i])

    def set_connected(self, bint reached):
        store(&self.control.unavailable, not reached)
        store(&self.control.connected_until,
              read_clock(NULL) + 2 * LEADER_TIMEOUT if reached else 0)

    def clear_connected(self):
        """Report that the elected worker is not trying the fleet's store."""
        store(&self.control.unavailable, 0)
        store(&self.control.connected_until, 0)

    def breakers(self):
        """The record index of each breaker on the host, by name."""
        cdef size_t index
        found = {}
        for index in range(RECORDS):
            if self.host.memory.names[index]:
                name = name_at(self.host, index, "breaker")
                if name is not None:
                    found[name] = index
        return found

    def is_voting(self, size_t index, uint64_t now):
        cdef Circuit* circuit = &self.host.memory.circuits[index % RECORDS]
        return load(&circuit.state.head) & VOTING != 0 and now < load(&circuit.vote_until)

    def report_hosts(self, uint64_t hosts):
        store(&self.control.hosts, hosts)

    def report_votes(self, size_t index, uint64_t votes):
        """Store how many other hosts vote to open a breaker."""
        cdef Circuit* circuit = &self.host.memory.circuits[index % RECORDS]
        if load(&circuit.votes) != votes:
            store(&circuit.votes, votes)
        if load(&circuit.overruled) > votes:
            store(&circuit.overruled, votes)
