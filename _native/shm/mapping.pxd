from libc.stdint cimport uint64_t

from .layout cimport EXTENSION_ROOM, HEADER_BYTES, Memory, extension_at
from .locks cimport FREE, Locks, test_record


cdef enum:
    BLOCKS_BYTES = 8 << 21  # the regions of the blocks, which are holes until they are written

cdef struct Mapping:
    Memory* memory
    size_t size  # up to the end of the key sets
    size_t length  # of all that is mapped: up to the end of the blocks
    Locks locks
    bint is_attached
    bint is_private  # anonymous memory has replaced the file's pages
    uint64_t family  # a random mark, locked by the process that mapped the file and by its forks
    uint64_t worker_id  # this process's; 0 until it needs one, and again after a fork
    uint64_t repairs  # how many times this process has handled a SIGBUS in the mapping
    char header[HEADER_BYTES]
    Mapping* next


cdef int attach(Mapping* mapping, int fd, const char* path, size_t size,
                const char* header) except -1
cdef int move_to(Mapping* mapping, int fd, const char* path) except -1
cdef void detach(Mapping* mapping) noexcept
cdef void unmap(Mapping* mapping) noexcept
cdef bytes read_at(Mapping* mapping, size_t offset, size_t size)
cdef int write_at(Mapping* mapping, size_t offset, bytes data) except -1
cdef bint has_older_workers(Mapping* mapping) noexcept nogil


cdef inline size_t blocks_at(size_t size) noexcept nogil:
    """The offset of the blocks' regions: past the extension's room and its spare byte."""
    return extension_at(size) + EXTENSION_ROOM + 4096


cdef inline bint record_is_locked(Mapping* mapping, size_t index) noexcept:
    """Whether another process uses the record. True if that cannot be known."""
    return test_record(&mapping.locks, index) != FREE
