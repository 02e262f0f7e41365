"""A descriptor that the application may close, or replace with its own, at any time.

A daemon closes every descriptor, and the next file that it opens gets the same number. So ours is
checked before each use: it must refer to the same file, at a seek position that nobody else would
choose. We never move that position, so it tells ours from one that the application has of the file.

A signal handler or a fork hook may call all of these but `open_another`.
"""

from libc.stdio cimport snprintf
from posix.fcntl cimport (
    F_DUPFD_CLOEXEC, O_CLOEXEC, O_NOCTTY, O_NONBLOCK, O_RDWR, SEEK_CUR, SEEK_SET, fcntl, open,
)
from posix.stat cimport fstat, stat, struct_stat
from posix.unistd cimport close, lseek


cdef enum:
    FIRST_FREE = 3  # a daemon expects the standard streams' numbers for its own next files

cdef off_t last_position = 0x70796764


cdef void adopt(File* file, int fd, const char* path) noexcept nogil:
    global last_position
    cdef struct_stat status
    fstat(fd, &status)
    last_position += 1
    file.fd, file.device, file.inode, file.path = fd, status.st_dev, status.st_ino, path
    file.position = lseek(fd, last_position, SEEK_SET)


cdef inline bint _is_same(File* file, struct_stat* status) noexcept nogil:
    return status.st_dev == file.device and status.st_ino == file.inode


cdef bint is_open(File* file) noexcept nogil:
    """Whether `file.fd` is still ours. If not, the number is forgotten."""
    cdef struct_stat status
    if file.fd >= 0 and not (fstat(file.fd, &status) == 0 and _is_same(file, &status)
                             and lseek(file.fd, 0, SEEK_CUR) == file.position):
        file.fd = -1
    return file.fd >= 0


cdef int _open_if_same(File* file, const char* path) noexcept nogil:
    cdef struct_stat status
    cdef int fd = -1
    # Checked before opening too: closing another state file would drop our locks on it.
    if stat(path, &status) == 0 and _is_same(file, &status):
        fd = open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK)
    if fd >= 0 and not (fstat(fd, &status) == 0 and _is_same(file, &status)):
        close(fd)
        return -1
    return fd


cdef int open_another(File* file) noexcept nogil:
    """Open the file again, with an open file description of its own. Returns -1 on failure."""
    cdef char link[32]
    cdef int fd = _open_if_same(file, file.path)
    snprintf(link, sizeof(link), b"/proc/self/fd/%d", file.fd)
    return fd if fd >= 0 else _open_if_same(file, link)


cdef bint reopen(File* file) noexcept nogil:
    """Replace a lost descriptor. False if the file has no path or access, or none is free."""
    cdef int fd = _open_if_same(file, file.path), low = fd
    if 0 <= low < FIRST_FREE:
        fd = fcntl(low, F_DUPFD_CLOEXEC, FIRST_FREE)
        close(low)
    if fd >= 0:
        adopt(file, fd, file.path)
    return fd >= 0


cdef void close_file(File* file) noexcept nogil:
    if is_open(file):
        close(file.fd)
    file.fd, file.path = -1, b""
