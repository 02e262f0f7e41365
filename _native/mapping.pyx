"""Maps state files, and keeps the mappings sound through forks and truncation.

A process shows that it lives, and which records it uses, by holding POSIX locks on bytes of the
file. The kernel drops them when it dies, a forked child does not inherit them, and they mean the
same in every container. They also vanish when the process closes *any* descriptor of the file, so
it must open only one.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EACCES, EAGAIN, errno
from libc.signal cimport SIG_DFL, SIG_IGN, SIGBUS, raise_
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_GETLK, F_RDLCK, F_SETLK, F_UNLCK, F_WRLCK, fcntl, flock
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
    mmap, munmap,
)
from posix.signal cimport SA_ONSTACK, SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from posix.types cimport off_t
from posix.unistd cimport close, pwrite

from .layout cimport EXTENSION_ROOM, OWN_TICKETS, Extension, extension_at
from .platform cimport reserve_room, uses_linux, was_raised

import os


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

ctypedef void (*InfoHandler)(int, siginfo_t*, void*) noexcept nogil
ctypedef void (*PlainHandler)(int) noexcept nogil

cdef enum:
    _IN_USE = 0
    _FIRST_TICKET = 16
    _FIRST_RECORD = 1 << 21
    _SPARE = (1 << 12) - 1  # past the mapping: the first shelf's last byte, which is never used
    _MOST_REPAIRS = 1000

IN_USE_BYTE = _IN_USE  # shared by every process that maps the file
REPAIR_BYTE = 1  # held while a damaged file is being removed
USES_LINUX = uses_linux()

cdef Mapping* attached = NULL
cdef bint hooked = False
cdef sigaction_t earlier_handler


cdef int _reserve(int fd, off_t size) noexcept nogil:
    cdef off_t start = extension_at(size)
    return (reserve_room(fd, 0, size, size + _SPARE)
            or reserve_room(fd, start, sizeof(Extension), start + EXTENSION_ROOM))


def reserve(int fd, off_t size):
    """Make room for a mapping of this size and its extension, and change nothing in them."""
    cdef int error
    with nogil:
        error = _reserve(fd, size)
    if error:
        raise OSError(error, os.strerror(error))


cdef int _lock(int fd, int command, flock* lock, short kind, off_t byte) noexcept nogil:
    memset(lock, 0, sizeof(flock))
    lock.l_type = kind
    lock.l_start = byte
    lock.l_len = 1
    return fcntl(fd, command, lock)


cdef bint _try_lock(Mapping* mapping, short kind, off_t byte) noexcept:
    """False only if another process has it: where locks fail, the service still has to answer."""
    cdef flock lock
    if _lock(mapping.fd, F_SETLK, &lock, kind, byte) == 0:
        return True
    return errno != EAGAIN and errno != EACCES


cdef bint _is_locked(Mapping* mapping, off_t byte) noexcept:
    """Whether another process has it. In doubt it does, so that no limit is exceeded."""
    cdef flock lock
    return _lock(mapping.fd, F_GETLK, &lock, F_WRLCK, byte) != 0 or lock.l_type != F_UNLCK


def is_used_elsewhere(int fd):
    """Whether a guard in another process has this state file open, and not just to remove it."""
    cdef flock lock
    return _lock(fd, F_GETLK, &lock, F_WRLCK, _IN_USE) != 0 or lock.l_type == F_RDLCK


cdef bint claim_ticket(Mapping* mapping, uint64_t ticket) noexcept:
    return _try_lock(mapping, F_WRLCK, _FIRST_TICKET + ticket)


cdef bint ticket_is_claimed(Mapping* mapping, uint64_t ticket) noexcept:
    return _is_locked(mapping, _FIRST_TICKET + ticket)


cdef bint has_older_workers(Mapping* mapping) noexcept nogil:
    """Whether a worker of release 0.1 uses the file."""
    cdef flock lock
    memset(&lock, 0, sizeof(flock))
    lock.l_type = F_WRLCK
    lock.l_start = _FIRST_TICKET
    lock.l_len = OWN_TICKETS
    return fcntl(mapping.fd, F_GETLK, &lock) == 0 and lock.l_type != F_UNLCK


cdef bint lock_record(Mapping* mapping, size_t index, short kind) noexcept:
    return _try_lock(mapping, kind, _FIRST_RECORD + index)


cdef bint record_is_locked(Mapping* mapping, size_t index) noexcept:
    return _is_locked(mapping, _FIRST_RECORD + index)


cdef void _after_fork() noexcept nogil:
    # Registered with libc, since servers written in C fork without running Python's hooks.
    cdef flock lock
    cdef Mapping* mapping = attached
    while mapping != NULL:
        mapping.ticket = 0
        _lock(mapping.fd, F_SETLK, &lock, F_RDLCK, _IN_USE)
        mapping = mapping.next


cdef bint _make_private(Mapping* mapping) noexcept nogil:
    return mmap(mapping.memory, mapping.length, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED


cdef bint _regrow(Mapping* mapping) noexcept nogil:
    # A fault that growing does not cure, such as a disk's error or quota, would recur for ever.
    mapping.repairs += 1
    if (mapping.repairs <= _MOST_REPAIRS
            and pwrite(mapping.fd, mapping.header, HEADER_BYTES, 0) == HEADER_BYTES
            and _reserve(mapping.fd, mapping.size) == 0):
        return True
    return _make_private(mapping)


cdef void _on_bus_error(int number, siginfo_t* info, void* context) noexcept nogil:
    """Touching a file that someone has truncated is a bus error: regrow it and carry on.

    A later handler, such as faulthandler's, puts this one back and raises the signal anew, which
    loses the address. Returning then runs the instruction again: if it still faults, the signal
    comes straight here.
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
        (<PlainHandler><void*>earlier_handler.sa_handler)(number)


cdef void _hook_process() noexcept:
    global hooked
    cdef sigaction_t handler
    memset(&handler, 0, sizeof(handler))
    handler.sa_sigaction = _on_bus_error
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK
    sigaction(SIGBUS, &handler, &earlier_handler)
    pthread_atfork(NULL, NULL, _after_fork)
    hooked = True


cdef int attach(Mapping* mapping, int fd, size_t size, const char* header) except -1:
    """Map the file. On success the descriptor belongs to the mapping."""
    global attached
    cdef size_t length = extension_at(size) + sizeof(Extension)
    cdef void* memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
    if memory == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    if not hooked:
        _hook_process()
    mapping.memory = <Memory*>memory
    mapping.size = size
    mapping.length = length
    mapping.fd = fd
    mapping.repairs = 0
    memcpy(mapping.header, header, HEADER_BYTES)
    mapping.next = attached
    attached = mapping
    return 0


cdef void detach(Mapping* mapping) noexcept:
    """Let go of the file. The addresses stay valid, for requests that are still in flight."""
    cdef Mapping** link = &attached
    if mapping.memory == NULL or mapping.fd < 0:
        return
    while link[0] != mapping:
        link = &link[0].next
    link[0] = mapping.next
    _make_private(mapping)
    close(mapping.fd)
    mapping.fd = -1


cdef void unmap(Mapping* mapping) noexcept:
    detach(mapping)
    if mapping.memory != NULL:
        munmap(mapping.memory, mapping.length)
