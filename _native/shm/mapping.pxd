from libc.stdint cimport uint64_t

from .layout cimport HEADER_BYTES, Memory
from .locks cimport FREE, Locks, test_record


cdef struct Mapping:
    Memory* memory
    size_t size  # up to the end of the key sets
    size_t length  # of all that is mapped: up to the end of the extension
    Locks locks
    bint is_attached
    bint is_private  # its memory is no longer the file's
    uint64_t family  # the mark of the process that mapped it, and of those forked from that
    uint64_t worker_id  # this process's; 0 until it needs one, and again after a fork
    uint64_t repairs  # bus errors that this process has met in it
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


cdef inline bint record_is_locked(Mapping* mapping, size_t index) noexcept:
    """By another process. In doubt it is."""
    return test_record(&mapping.locks, index) != FREE
