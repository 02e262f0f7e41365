"""System calls that keep the GIL, so that no thread of the app can reuse a descriptor meanwhile."""

from cpython.exc cimport PyErr_SetFromErrno
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, read

import os


def identity(int fd):
    """The device and inode of a descriptor, or None if it is not open."""
    cdef struct_stat status
    return (status.st_dev, status.st_ino) if fstat(fd, &status) == 0 else None


def read_file(path):
    """Read a small file of /proc or /sys. Any other file could wait for a disk, holding the GIL."""
    cdef char[16384] chunk
    cdef Py_ssize_t size = 1
    cdef bytes name = os.fsencode(path)
    cdef bytearray data = bytearray()
    cdef int fd = open(name, O_RDONLY | O_CLOEXEC)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    try:
        while size:
            size = read(fd, chunk, sizeof(chunk))
            if size < 0:
                PyErr_SetFromErrno(OSError)
            data += chunk[:size]
    finally:
        close(fd)
    return bytes(data)
