cimport cython
from libc.stdint cimport uint8_t, uint64_t

from ..base.clock cimport Clock
from ..http.address cimport Address, Networks
from ..shm.host cimport Host


cdef enum:
    RANGE_BYTES = 17

cdef struct Block:  # a stored format. _state/blocks.py packs it, and explains the last four.
    uint8_t range[RANGE_BYTES]  # see config/ranges.py
    uint8_t page
    uint8_t _aligned[6]
    uint64_t expires  # on the host's clock; 0 for a withdrawal
    double until, unsent_since, given
    uint64_t tree


@cython.final
cdef class BlockTable:
    cdef readonly bytes data
    cdef const Block* blocks
    cdef readonly Py_ssize_t size
    cdef Networks ipv4, ipv6  # made on first use, of the blocks that were then in force
    cdef uint64_t next_end  # of any of those

    cdef int point_at(self, bytes data) except -1
    cdef Py_ssize_t find(self, const char* key) noexcept
    cdef int index(self, uint64_t now) except -1
    cdef bint contains(self, Address address, Clock clock) except -1


@cython.final
cdef class Blocklist:
    cdef Host host
    cdef object control
    cdef uint64_t version
    cdef BlockTable table
    cdef public object on_damage
    cdef public BlockTable fixed

    cdef int reload(self) except -1
    cdef bint contains(self, Address address, Clock clock) except -1


cdef inline bint has_blocks(Blocklist blocks) noexcept:
    """False if there are none for certain. It is all that a guard without blocks pays."""
    return (blocks.version != blocks.host.extension.blocks_version
            or blocks.table.size or blocks.fixed.size)
