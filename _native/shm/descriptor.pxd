from posix.types cimport dev_t, ino_t, off_t


cdef struct File:
    int fd  # -1 while this process has none
    dev_t device
    ino_t inode
    off_t position
    const char* path  # absolute, or empty


cdef void adopt(File* file, int fd, const char* path) noexcept nogil
cdef bint is_open(File* file) noexcept nogil
cdef bint reopen(File* file) noexcept nogil
cdef int open_another(File* file) noexcept nogil
cdef void close_file(File* file) noexcept nogil
