"""Maps state files, and keeps the mappings valid through forks and truncation."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport ENOSPC
from libc.signal cimport SIG_DFL, SIG_IGN, SIGBUS, raise_
from libc.string cimport memcpy, memset
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ,
    PROT_WRITE, mmap, munmap,
)
from posix.signal cimport SA_ONSTACK, SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from posix.types cimport off_t
from posix.unistd cimport pread, pwrite

from .descriptor cimport adopt
from .layout cimport EXTENSION_ROOM, NEW_RELEASE_BIT, Extension, extension_at
from .locks cimport HELD, descriptor, drop_locks, forget_parent, set_mark, test_worker_ids, use_file
from ..base.platform cimport make_writable, reserve_room, uses_linux, was_raised

import os


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

ctypedef void (*InfoHandler)(int, siginfo_t*, void*) noexcept nogil
ctypedef void (*SimpleHandler)(int) noexcept nogil

cdef enum:
    _SPARE = (1 << 12) - 1  # past the key sets: the first region's last byte, which is never used
    _MAX_REPAIRS = 1000

USES_LINUX = uses_linux()

cdef Mapping* attached = NULL
cdef bint hooked = False
cdef sigaction_t earlier_handler


cdef int _reserve(int fd, off_t size) noexcept nogil:
    cdef off_t start = extension_at(size)
    return (reserve_room(fd, 0, size, size + _SPARE)
            or reserve_room(fd, start, sizeof(Extension), start + EXTENSION_ROOM))


def reserve(int fd, off_t size):
    """Allocate a file's first `size` bytes and its extension, without changing their contents."""
    cdef int error
    with nogil:
        error = _reserve(fd, size)
    if error:
        raise OSError(error, os.strerror(error))


cdef bytes read_at(Mapping* mapping, size_t offset, size_t size):
    """Read a region, up to the end of the file. Unlike the mapping, `pread` allocates no hole."""
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    cdef int fd = descriptor(&mapping.locks)
    cdef ssize_t count = size
    if fd < 0 or mapping.is_private:
        memcpy(<char*>data, <char*>mapping.memory + offset, size)
    else:
        count = pread(fd, <char*>data, size, offset)
    if count < 0:
        PyErr_SetFromErrno(OSError)
    return data[:count]


cdef int write_at(Mapping* mapping, size_t offset, bytes data) except -1:
    """Write a region. A full file system is an ``OSError``, where a store would be a SIGBUS."""
    cdef int fd = descriptor(&mapping.locks)
    cdef size_t done = 0, size = len(data)
    cdef ssize_t count
    if fd < 0 or mapping.is_private:
        if not make_writable(<char*>mapping.memory + offset, size):
            raise OSError(ENOSPC, os.strerror(ENOSPC))
        memcpy(<char*>mapping.memory + offset, <const char*>data, size)
        return 0
    while done < size:  # after a short write, the next gives the reason
        count = pwrite(fd, <const char*>data + done, size - done, offset + done)
        if count < 0:
            PyErr_SetFromErrno(OSError)
        done += count
    return 0


cdef bint has_older_workers(Mapping* mapping) noexcept nogil:
    """Whether a worker of release 0.1 uses the file."""
    return test_worker_ids(&mapping.locks, 0, NEW_RELEASE_BIT) == HELD


cdef void _after_fork() noexcept nogil:
    # Registered with libc, since servers written in C fork without running Python's hooks.
    cdef Mapping* mapping = attached
    while mapping != NULL:
        mapping.worker_id = 0
        forget_parent(&mapping.locks)
        mapping = mapping.next


cdef bint _make_private(Mapping* mapping) noexcept nogil:
    """Nothing is reserved, or some hundreds of closed guards would make every fork fail."""
    mapping.is_private = True
    return mmap(mapping.memory, mapping.length, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED


cdef bint _regrow(Mapping* mapping) noexcept nogil:
    cdef int fd = descriptor(&mapping.locks)
    # A fault that growing does not cure, such as a disk's error or quota, would recur for ever.
    mapping.repairs += 1
    if (mapping.repairs <= _MAX_REPAIRS and fd >= 0
            and pwrite(fd, mapping.header, HEADER_BYTES, 0) == HEADER_BYTES
            and _reserve(fd, mapping.size) == 0):
        return True
    return _make_private(mapping)


cdef void _on_bus_error(int number, siginfo_t* info, void* context) noexcept nogil:
    """Handle the SIGBUS that comes of touching a truncated state file: regrow it and carry on.

    A handler installed later, such as faulthandler's, restores this one and raises the signal
    again, without the address. Returning then retries the instruction: if it still faults, the
    signal comes straight here. A fault in other memory goes to the handler installed before ours.
    """
    cdef Mapping* mapping = attached
    if mapping != NULL and was_raised(info):
        return
    while mapping != NULL:
        if <size_t>(<char*>info.si_addr - <char*>mapping.memory) < mapping.length:
            if _regrow(mapping):
                return
        mapping = mapping.next
    if earlier_handler.sa_flags & SA_SIGINFO:
        (<InfoHandler><void*>earlier_handler.sa_sigaction)(number, info, context)
    elif earlier_handler.sa_handler == SIG_DFL or earlier_handler.sa_handler == SIG_IGN:
        sigaction(SIGBUS, &earlier_handler, NULL)
        raise_(SIGBUS)
    else:
        (<SimpleHandler><void*>earlier_handler.sa_handler)(number)


cdef void _hook_process() noexcept:
    global hooked
    cdef sigaction_t handler
    memset(&handler, 0, sizeof(handler))
    handler.sa_sigaction = _on_bus_error
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK
    sigaction(SIGBUS, &handler, &earlier_handler)
    pthread_atfork(NULL, NULL, _after_fork)
    hooked = True


cdef void _adopt(Mapping* mapping, int fd, const char* path) noexcept:
    adopt(&mapping.locks.file, fd, path)
    set_mark(&mapping.locks, mapping.family)
    mapping.is_private = False
    mapping.worker_id = 0


cdef int attach(Mapping* mapping, int fd, const char* path, size_t size,
                const char* header) except -1:
    """Map the file. On success the descriptor belongs to the mapping. `path` must outlive it."""
    global attached
    cdef size_t length = blocks_at(size) + BLOCKS_BYTES
    mapping.family = int.from_bytes(os.urandom(4))
    cdef void* memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
    if memory == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    if not hooked:
        _hook_process()
    mapping.memory = <Memory*>memory
    mapping.size = size
    mapping.length = length
    mapping.is_attached = True
    mapping.repairs = 0
    memcpy(mapping.header, header, HEADER_BYTES)
    _adopt(mapping, fd, path)
    mapping.next = attached
    attached = mapping
    return 0


cdef int move_to(Mapping* mapping, int fd, const char* path) except -1:
    """Map an empty file at the same addresses. On success the descriptor belongs to the mapping."""
    if mmap(mapping.memory, mapping.length, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED,
            fd, 0) == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    memcpy(mapping.memory.header, mapping.header, HEADER_BYTES)
    drop_locks(&mapping.locks)
    _adopt(mapping, fd, path)
    use_file(&mapping.locks)
    return 0


cdef void detach(Mapping* mapping) noexcept:
    """Close the file. The addresses stay valid, for requests that are still in flight."""
    cdef Mapping** link = &attached
    if not mapping.is_attached:
        return
    while link[0] != mapping:
        link = &link[0].next
    link[0] = mapping.next
    _make_private(mapping)
    drop_locks(&mapping.locks)
    mapping.is_attached = False


cdef void unmap(Mapping* mapping) noexcept:
    detach(mapping)
    if mapping.memory != NULL:
        munmap(mapping.memory, mapping.length)
