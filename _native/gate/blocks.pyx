"""The host's blocked address ranges: a sorted table that is replaced whole, and its index.

It is kept apart from the rest of the live config. Workers of release 0.1 would drop it from there,
and a worker loads 10,000 records in well under a millisecond, where JSON would take tens.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcmp, memcpy

from ..base.atomics cimport Wide, load
from ..base.clock cimport NEVER, read_clock
from ..http.address cimport as_number, is_ipv4, prefix_mask

from ..shm.control import ControlBlock


cdef enum:
    _PAGES = 64

PAGES = _PAGES


cdef uint64_t _checksum(const Block* blocks, Py_ssize_t size) noexcept:
    """Fletcher's, in words. Junk in the state file must not block anyone."""
    cdef const uint64_t* words = <const uint64_t*>blocks
    cdef uint64_t total = 1, weighted = 0
    cdef size_t i
    for i in range(size * sizeof(Block) // sizeof(uint64_t)):
        total += words[i]
        weighted += total
    return total ^ weighted << 1


cdef inline Address _first(const uint8_t* packed) noexcept:
    cdef Address address
    cdef int i
    address.high = address.low = 0
    for i in range(8):
        address.high = address.high << 8 | packed[i]
        address.low = address.low << 8 | packed[8 + i]
    return address


cdef inline Wide _last(const uint8_t* packed) noexcept:
    return as_number(_first(packed)) | ~as_number(prefix_mask(min(packed[16], 128)))


cdef inline bytes _record(const Block* block):
    return PyBytes_FromStringAndSize(<const char*>block, sizeof(Block))


cdef const char* _sized(bytes data, size_t size) except NULL:
    if <size_t>len(data) != size:
        raise ValueError(f"it must be {size} bytes")
    return PyBytes_AS_STRING(data)


cdef inline bint _matters(const Block* block, uint64_t now, bint has_store) noexcept:
    """The sync loop decides how long to keep the fleet's withdrawals."""
    return block.expires > now or block.unsent_since != 0 or (has_store and block.tree != 0)


@cython.final
cdef class BlockTable:
    """An immutable table of records, sorted by range. `data` is those and a checksum, or empty."""

    def __init__(self, bytes data not None=b""):
        self.point_at(data)
        cdef const uint64_t* checksum = <const uint64_t*>(self.blocks + self.size)
        if data and (len(data) % sizeof(Block) != sizeof(uint64_t)
                     or checksum[0] != _checksum(self.blocks, self.size)):
            raise ValueError("the table of blocks is damaged")

    cdef int point_at(self, bytes data) except -1:
        self.data = data
        self.blocks = <const Block*>PyBytes_AS_STRING(data)
        self.size = len(data) // sizeof(Block)
        return 0

    cdef Py_ssize_t find(self, const char* key) noexcept:
        """The position of the first record that is not before this range."""
        cdef Py_ssize_t middle, start = 0, end = self.size
        while start < end:
            middle = (start + end) // 2
            if memcmp(self.blocks[middle].range, key, RANGE_BYTES) < 0:
                start = middle + 1
            else:
                end = middle
        return start

    def get(self, bytes key not None):
        """The record of this range, or None."""
        cdef Py_ssize_t at = self.find(_sized(key, RANGE_BYTES))
        if at < self.size and memcmp(self.blocks[at].range, <const char*>key, RANGE_BYTES) == 0:
            return _record(&self.blocks[at])
        return None

    def covering(self, bytes key not None, uint64_t now):
        """The records in force that hold all of this range, the widest first."""
        cdef const uint8_t* inner = <const uint8_t*>_sized(key, RANGE_BYTES)
        cdef uint8_t[RANGE_BYTES] outer
        cdef Py_ssize_t at
        cdef int bits, i
        found = []
        for bits in range(96 if is_ipv4(_first(inner)) else 0, inner[16] + 1):
            for i in range(16):
                outer[i] = inner[i] & 0xFF00 >> max(min(bits - 8 * i, 8), 0)
            outer[16] = bits
            at = self.find(<const char*>outer)
            if (at < self.size and self.blocks[at].expires > now
                    and memcmp(self.blocks[at].range, outer, RANGE_BYTES) == 0):
                found.append(_record(&self.blocks[at]))
        return found

    def count(self, uint64_t now):
        """How many blocks are in force."""
        cdef Py_ssize_t i, found = 0
        for i in range(self.size):
            found += self.blocks[i].expires > now
        return found

    def has_unsent(self):
        cdef Py_ssize_t i
        for i in range(self.size):
            if self.blocks[i].unsent_since != 0:
                return True
        return False

    def pages(self):
        """The records of each page, joined."""
        cdef Py_ssize_t[_PAGES] sizes
        cdef char* ends[_PAGES]
        cdef Py_ssize_t i, page
        for page in range(_PAGES):
            sizes[page] = 0
        for i in range(self.size):
            sizes[self.blocks[i].page % _PAGES] += sizeof(Block)
        found = []
        for page in range(_PAGES):
            found.append(PyBytes_FromStringAndSize(NULL, sizes[page]))
            ends[page] = PyBytes_AS_STRING(found[page])
        for i in range(self.size):
            page = self.blocks[i].page % _PAGES
            memcpy(ends[page], &self.blocks[i], sizeof(Block))
            ends[page] += sizeof(Block)
        return found

    def changed(self, list changes not None, uint64_t now, bint has_store):
        """Return a table with these changes, and without the records that matter no more.

        A change is a range, its old record and its new one, either of which may be None. It is left
        out unless the table has that old record. The changes must be sorted, one for each range.
        """
        cdef Py_ssize_t room = (self.size + len(changes)) * sizeof(Block) + sizeof(uint64_t)
        cdef bytes key, old, new, data = PyBytes_FromStringAndSize(NULL, room)
        cdef Block* kept = <Block*>PyBytes_AS_STRING(data)
        cdef BlockTable table = BlockTable.__new__(BlockTable)
        cdef Py_ssize_t end, at = 0, size = 0
        cdef bint is_there
        for key, old, new in (*changes, (None, None, None)):
            end = self.size if key is None else self.find(_sized(key, RANGE_BYTES))
            while at < end:
                kept[size] = self.blocks[at]
                size += _matters(&kept[size], now, has_store)
                at += 1
            if key is None:
                break
            is_there = at < self.size and not memcmp(self.blocks[at].range, <char*>key, RANGE_BYTES)
            if is_there != (old is not None) or is_there and memcmp(
                    &self.blocks[at], _sized(old, sizeof(Block)), sizeof(Block)):
                continue
            at += is_there
            if new is not None:
                memcpy(&kept[size], _sized(new, sizeof(Block)), sizeof(Block))
                size += _matters(&kept[size], now, has_store)
        (<uint64_t*>(kept + size))[0] = _checksum(kept, size)
        table.point_at(data[:size * sizeof(Block) + sizeof(uint64_t)] if size else b"")
        return table

    cdef int index(self, uint64_t now) except -1:
        """Merge the ranges in force. A wide IPv6 range does not mean the IPv4 addresses in it."""
        cdef Networks ipv4 = Networks((), self.size), ipv6 = Networks((), self.size)
        cdef uint64_t next_end = NEVER
        cdef const Block* block
        cdef Address first
        cdef Py_ssize_t i
        for i in range(self.size):
            block = &self.blocks[i]
            if block.expires > now:
                next_end = min(next_end, block.expires)
                first = _first(block.range)
                if is_ipv4(first):
                    ipv4.add(as_number(first), _last(block.range))
                else:
                    ipv6.add(as_number(first), _last(block.range))
        ipv4.index()
        ipv6.index()
        self.ipv4, self.ipv6, self.next_end = ipv4, ipv6, next_end
        return 0

    cdef bint contains(self, Address address, Clock clock) except -1:
        if self.ipv4 is None:
            self.index(read_clock(clock))
        # Time only ends blocks, so an address that is not in the index needs no look at the clock.
        while self.ipv4.contains(address) if is_ipv4(address) else self.ipv6.contains(address):
            if read_clock(clock) < self.next_end:
                return True
            self.index(read_clock(clock))
        return False


@cython.final
cdef class Blocklist:
    """A process's copy of the host's table. `fixed` has the blocks in its guard's settings."""

    def __init__(self, Host host not None):
        self.host = host
        self.control = ControlBlock(host)
        self.table = self.fixed = BlockTable()

    cdef int reload(self) except -1:
        version, data = self.control.read_blocks()
        try:
            self.version, self.table = version, BlockTable(data)
        except ValueError:  # a new worker could not read it either, and all workers must agree
            self.version, self.table = version, BlockTable()
            if self.on_damage is not None:
                self.on_damage()
        return 0

    def read(self):
        """The version of the host's table, and the table."""
        if self.version != load(&self.host.extension.blocks_version):
            self.reload()
        return self.version, self.table

    def replace(self, uint64_t old, BlockTable table not None):
        """Replace version `old`. False if another writer came first. Raises ``OSError``."""
        cdef uint64_t version = self.control.replace_blocks(old, table.data)
        if version:
            self.version, self.table = version, table
        return version != 0

    cdef bint contains(self, Address address, Clock clock) except -1:
        cdef BlockTable table
        if self.version != load(&self.host.extension.blocks_version):
            try:
                self.reload()
            except OSError:  # the last table serves, and the next request tries again
                pass
        table = self.table
        return (table.size != 0 and table.contains(address, clock)
                or self.fixed.size != 0 and self.fixed.contains(address, clock))
