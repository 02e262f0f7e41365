from libc.stdint cimport uint64_t


cdef bint read_ages(int fd, uint64_t* last_byte, uint64_t* connection) noexcept
