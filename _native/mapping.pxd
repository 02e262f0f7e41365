from libc.stdint cimport uint64_t

from .layout cimport HEADER_BYTES, Memory


cdef struct Mapping:
    Memory* memory
    size_t size  # up to the end of the key sets
    size_t length  # of all that is mapped: up to the end of the extension
    int fd  # -1 once detached
    uint64_t ticket  # this process's; 0 until it needs one, and again after a fork
    uint64_t repairs  # bus errors that this process has met in it
    char header[HEADER_BYTES]
    Mapping* next


cdef int attach(Mapping* mapping, int fd, size_t size, const char* header) except -1
cdef void detach(Mapping* mapping) noexcept
cdef void unmap(Mapping* mapping) noexcept
cdef bint claim_ticket(Mapping* mapping, uint64_t ticket) noexcept
cdef bint ticket_is_claimed(Mapping* mapping, uint64_t ticket) noexcept
cdef bint has_older_workers(Mapping* mapping) noexcept nogil
cdef bint lock_record(Mapping* mapping, size_t index, short kind) noexcept
cdef bint record_is_locked(Mapping* mapping, size_t index) noexcept
