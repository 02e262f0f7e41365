"""The file locks by which a process shows that it is alive, and what it uses. None ever blocks.

They are on single bytes of the state file. The kernel drops them when the process dies, and they
mean the same in every container. There are two kinds, which conflict with each other:

- A POSIX lock belongs to the process, and is dropped when it closes *any* descriptor of the file.
  These are taken again when our descriptor is found to be closed.
- An OFD lock, which only Linux has, belongs to an open file description. It lasts for as long as
  that is mapped, whatever is closed, and forked children share it.

    byte            shows                          kind
    0               the file is in use             both: /proc/locks gives pids only for POSIX locks
    1               it is being repaired           POSIX
    2 to 9          a region is being written      POSIX
    from 16         a worker is alive              OFD, and not shared with children; else POSIX
    from 2 ** 21    a record is in use             POSIX
    from 2 ** 32    a mark has a live holder       OFD; else POSIX
"""

from libc.errno cimport EACCES, EAGAIN, errno
from libc.string cimport memset
from posix.fcntl cimport F_GETLK, F_RDLCK, F_SETLK, F_UNLCK, F_WRLCK, fcntl, flock
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_NONE, mmap, munmap
from posix.types cimport off_t
from posix.unistd cimport close

from .descriptor cimport close_file, is_open, open_another, reopen
from ..base.platform cimport lock_description, uses_linux


cdef enum:
    _IN_USE = 0
    _FIRST_REGION = 2
    _FIRST_WORKER_ID = 16
    _FIRST_RECORD = 1 << 21

cdef extern from *:
    const off_t _FIRST_MARK "(1LL << 32)"

IN_USE_BYTE = _IN_USE
REPAIR_BYTE = 1


cdef flock _range(short kind, off_t first, off_t count) noexcept nogil:
    cdef flock lock
    memset(&lock, 0, sizeof(flock))
    lock.l_type = kind
    lock.l_start = first
    lock.l_len = count
    return lock


cdef bint _try_lock(int fd, short kind, off_t byte) noexcept nogil:
    """False only if another process holds the lock: where locks fail, the service must go on."""
    cdef flock lock = _range(kind, byte, 1)
    return fd < 0 or fcntl(fd, F_SETLK, &lock) == 0 or errno not in (EAGAIN, EACCES)


cdef bint _try_ofd_lock(int fd, short kind, off_t byte) noexcept nogil:
    cdef flock lock = _range(kind, byte, 1)
    return fd >= 0 and lock_description(fd, &lock)


cdef Lock _test(int fd, off_t first, off_t count) noexcept nogil:
    cdef flock lock = _range(F_WRLCK, first, count)
    if fd < 0 or fcntl(fd, F_GETLK, &lock) != 0:
        return UNKNOWN
    return FREE if lock.l_type == F_UNLCK else HELD


def is_used_elsewhere(int fd):
    """Whether a guard in another process uses this file. A lock to remove it does not count."""
    cdef flock lock = _range(F_WRLCK, _IN_USE, 1)
    return fcntl(fd, F_GETLK, &lock) != 0 or lock.l_type == F_RDLCK


cdef void _restore(Locks* locks, int fd) noexcept nogil:
    """Take the POSIX locks again."""
    cdef size_t index
    if locks.is_user:
        _try_lock(fd, F_RDLCK, _IN_USE)
    if locks.worker_id and locks.pin == NULL:
        _try_lock(fd, F_WRLCK, _FIRST_WORKER_ID + locks.worker_id)
    for index in range(RECORDS):
        if locks.holders[index]:
            _try_lock(fd, F_RDLCK, _FIRST_RECORD + index)


cdef int descriptor(Locks* locks) noexcept nogil:
    """Our descriptor, reopened if need be, or -1. Use it at once, without releasing the GIL."""
    if not is_open(&locks.file) and reopen(&locks.file):
        _restore(locks, locks.file.fd)
    return locks.file.fd


cdef void use_file(Locks* locks) noexcept nogil:
    """Lock the file as in use with an OFD lock. The caller has taken the POSIX lock."""
    locks.is_user = True
    _try_ofd_lock(descriptor(locks), F_RDLCK, _IN_USE)


cdef void _unpin(Locks* locks) noexcept nogil:
    if locks.pin != NULL:
        munmap(locks.pin, 1)
    locks.pin, locks.worker_id = NULL, 0


cdef void forget_parent(Locks* locks) noexcept nogil:
    """Give up the parent's worker id after a fork. `lock_worker_id` locks the child's records."""
    _unpin(locks)
    if locks.is_user:
        _try_lock(descriptor(locks), F_RDLCK, _IN_USE)


cdef void drop_locks(Locks* locks) noexcept nogil:
    _unpin(locks)
    close_file(&locks.file)


cdef bint lock_worker_id(Locks* locks, uint64_t worker_id) noexcept nogil:
    """Lock a worker id for as long as this process lives. False only if another process has it.

    The lock is on an open file description of its own, which only a mapped page keeps open. So
    there is no descriptor that the application could close, or that a child could keep.
    """
    cdef int fd = descriptor(locks)
    cdef int own = open_another(&locks.file) if fd >= 0 and uses_linux() else -1
    cdef void* pin = MAP_FAILED
    if _try_ofd_lock(own, F_WRLCK, _FIRST_WORKER_ID + worker_id):
        pin = mmap(NULL, 1, PROT_NONE, MAP_SHARED, own, 0)
    if own >= 0:
        close(own)
    _restore(locks, fd)  # after that close, and after a fork
    if pin != MAP_FAILED:
        locks.pin = pin
    elif not _try_lock(fd, F_WRLCK, _FIRST_WORKER_ID + worker_id):
        return False
    locks.worker_id = worker_id
    return True


cdef Lock test_worker_ids(Locks* locks, uint64_t first, uint64_t count) noexcept nogil:
    return _test(descriptor(locks), _FIRST_WORKER_ID + first, count)


cdef bint lock_record(Locks* locks, size_t index, short kind) noexcept nogil:
    return _try_lock(descriptor(locks), kind, _FIRST_RECORD + index)


cdef Lock test_record(Locks* locks, size_t index) noexcept nogil:
    return _test(descriptor(locks), _FIRST_RECORD + index, 1)


cdef bint lock_region(Locks* locks, size_t number, short kind) noexcept nogil:
    return _try_lock(descriptor(locks), kind, _FIRST_REGION + number)


cdef void set_mark(Locks* locks, uint64_t mark) noexcept nogil:
    """Take a shared lock on a mark: any number of up to 56 bits, which others can then test."""
    cdef int fd = descriptor(locks)
    if not _try_ofd_lock(fd, F_RDLCK, _FIRST_MARK + mark):
        _try_lock(fd, F_RDLCK, _FIRST_MARK + mark)


cdef Lock test_mark(Locks* locks, uint64_t mark) noexcept nogil:
    return _test(descriptor(locks), _FIRST_MARK + mark, 1)
