from libc.stdint cimport int64_t
from posix.fcntl cimport flock
from posix.signal cimport siginfo_t
from posix.types cimport off_t, pid_t


cdef extern from "platform.h" nogil:
    bint uses_linux "pg_uses_linux"()
    int reserve_room "pg_reserve"(int fd, off_t start, off_t size, off_t spare)
    bint lock_description "pg_lock_description"(int fd, flock* lock)
    bint make_writable "pg_make_writable"(char* start, size_t size)
    int64_t process_start "pg_process_start"(pid_t pid)
    bint was_raised "pg_was_raised"(const siginfo_t* info)
