"""Shared memory that a user's other processes can read, for as long as any process is attached.

It is a System V segment that is marked for removal before anything is written to it. So it is in no
file system, and the kernel frees it when its last holder ends, however that happens. A forked child
holds it too. It needs no thread and no descriptor. Only Linux lets a process attach such a segment.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.string cimport memcpy
from posix.types cimport uid_t


cdef extern from "<sys/shm.h>" nogil:
    enum:
        IPC_PRIVATE, IPC_RMID, IPC_SET, IPC_STAT, SHM_RDONLY

    struct ipc_perm:
        uid_t uid

    struct shmid_ds:
        ipc_perm shm_perm
        size_t shm_segsz

    int shmget(int key, size_t size, int flags)
    void* shmat(int number, const void* address, int flags)
    int shmdt(const void* address)
    int shmctl(int number, int command, shmid_ds* status)


cdef Segment _attach(int number, size_t size, int flags):
    cdef Segment segment = Segment.__new__(Segment)
    cdef void* address = shmat(number, NULL, flags)
    if address == <void*>-1:
        PyErr_SetFromErrno(OSError)
    segment.address, segment.number, segment.size = <char*>address, number, size
    return segment


def create_segment(bytes data not None, uid_t owner):
    """Make a segment that only this process's user and `owner` can read. Raises ``OSError``."""
    cdef Segment segment
    cdef shmid_ds status
    cdef int number = shmget(IPC_PRIVATE, len(data), 0o600)
    if number < 0:
        PyErr_SetFromErrno(OSError)
    try:
        segment = _attach(number, len(data), 0)
    finally:
        shmctl(number, IPC_RMID, NULL)
    if shmctl(number, IPC_STAT, &status) == 0 and status.shm_perm.uid != owner:
        status.shm_perm.uid = owner
        shmctl(number, IPC_SET, &status)
    memcpy(segment.address, <const char*>data, segment.size)
    return segment


def find_segment(int number, size_t size):
    """Attach the segment of this number and size. ``None`` if this user can read no such one."""
    cdef shmid_ds status
    if shmctl(number, IPC_STAT, &status) != 0 or status.shm_segsz != size:
        return None
    try:
        return _attach(number, size, SHM_RDONLY)
    except OSError:
        return None


@cython.final
cdef class Segment:
    cdef char* address
    cdef readonly int number
    cdef readonly size_t size

    def __dealloc__(self):
        if self.address != NULL:
            shmdt(self.address)

    def read(self):
        return self.address[:self.size]
