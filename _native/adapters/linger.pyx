"""The lingering close of refused connections (RFC 9112, section 9.6), off the workers.

One thread in each process discards what those clients still send, until they hang up or pass a
limit. It never enters Python. So a busy worker cannot starve it of the GIL, it runs under uWSGI
without threads, and neither gevent nor the interpreter's exit has to know of it.

A daemon may close all descriptors and reuse their numbers, so each use checks what it refers to.
"""

from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t, uint64_t
from posix.fcntl cimport F_GETFD, F_SETFD, FD_CLOEXEC, fcntl
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.stat cimport S_ISSOCK, fstat, struct_stat
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec
from posix.unistd cimport close, dup2

from ..base.platform cimport uses_linux


cdef extern from "<fcntl.h>" nogil:
    enum: F_DUPFD_CLOEXEC

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd* descriptors, unsigned count, int milliseconds)

cdef extern from "<sys/socket.h>" nogil:
    enum: AF_UNIX, MSG_DONTWAIT, MSG_TRUNC, SHUT_RD, SHUT_WR, SOCK_STREAM
    ssize_t recv(int fd, void* buffer, size_t size, int flags)
    int shutdown(int fd, int how)
    int socketpair(int family, int kind, int protocol, int* pair)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)
    int pthread_create(pthread_t* thread, void* options, void* (*run)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t thread)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* options)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_sigmask(int how, const sigset_t* mask, sigset_t* previous)


cdef enum:
    MAX_CONNECTIONS = 1024
    FEW_CONNECTIONS = 4  # in a process that is short of descriptors
    SELECTABLE = 1024  # FD_SETSIZE
    TICK_MS = 10  # how soon the thread notices a new connection
    IDLE_TICKS = 100  # after which the thread ends
    PAUSE_NS = 1_000_000  # lets packets gather, so that one call discards many


cdef struct Connection:
    int fd  # our duplicate
    int server_fd  # the server's descriptor until it has closed it, and then -1
    uint64_t device, inode
    int64_t bytes_left
    double deadline
    bint is_ended  # the client has been sent the end of the stream
    double quiet, ends_at  # if not, it is sent that after this many seconds without input


# The mutex guards the next three. It is held for one connection's calls, none of which blocks.
cdef pthread_mutex_t mutex
cdef Connection[MAX_CONNECTIONS] connections
cdef int count = 0
cdef bint has_thread = False

cdef pollfd[MAX_CONNECTIONS] polled
cdef char[1 << 18] scratch


def take_over(int fd, double seconds, int64_t size):
    """End a connection whose answer is written, and discard its input within these limits.

    The server's descriptor becomes a socket whose peer has left. So the server has nothing to wait
    for, and cannot take the rest of the body for a request.
    """
    cdef int[2] pair
    cdef struct_stat status
    if not _is_socket(fd, &status):
        return
    shutdown(fd, SHUT_WR)
    if socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0:
        shutdown(fd, SHUT_RD)
        return
    close(pair[1])
    _add(fd, &status, True, seconds, size, 0)
    dup2(pair[0], fd)
    fcntl(fd, F_SETFD, FD_CLOEXEC)
    close(pair[0])


def outlive(int fd, double seconds, int64_t size, double quiet=0):
    """Keep a connection open when the server closes it, and from then on discard its input.

    The client sees the end of the stream once it has sent nothing for `quiet` seconds.
    """
    cdef struct_stat status
    if _is_socket(fd, &status):
        _add(fd, &status, False, seconds, size, quiet)


def stop_reading(int fd):
    """Have each read of a connection return at once. Unlike a socket's method, it leaves TLS on."""
    shutdown(fd, SHUT_RD)


cdef bint _is_socket(int fd, struct_stat* status) noexcept nogil:
    """A file must never be replaced, and to close a duplicate of it would release its locks."""
    return fstat(fd, status) == 0 and S_ISSOCK(status.st_mode)


cdef int _duplicate(int fd) noexcept nogil:
    """Leave the low numbers to the app if there is room above: `select` takes no others."""
    cdef rlimit limit
    getrlimit(RLIMIT_NOFILE, &limit)
    cdef int lowest = SELECTABLE if limit.rlim_cur >= 2 * SELECTABLE else 3  # past stderr
    return fcntl(fd, F_DUPFD_CLOEXEC, lowest)


cdef void _add(
    int fd, const struct_stat* status, bint is_ours, double seconds, int64_t size, double quiet
) noexcept nogil:
    global count, has_thread
    _lock()
    has_thread = has_thread or _start_thread()
    _drop_oldest(_capacity() - 1)
    cdef int duplicate = _duplicate(fd) if has_thread else -1
    cdef double now = _now()
    if duplicate >= 0:
        connections[count] = Connection(
            fd=duplicate, server_fd=-1 if is_ours else fd, device=status.st_dev,
            inode=status.st_ino, bytes_left=size, deadline=now + seconds, is_ended=is_ours,
            quiet=quiet, ends_at=now + quiet)
        count += 1
    _unlock()


cdef int _capacity() noexcept nogil:
    """An eighth of the process's descriptors, unless the server needs them."""
    cdef rlimit limit
    getrlimit(RLIMIT_NOFILE, &limit)
    cdef int eighth = min(limit.rlim_cur // 8, 1 << 24)
    # Numbers are given out lowest first, so this one is open only if three quarters were in use.
    if eighth < FEW_CONNECTIONS or fcntl(6 * eighth, F_GETFD) >= 0:
        return FEW_CONNECTIONS
    return min(eighth, <int>MAX_CONNECTIONS)


cdef void _drop_oldest(int keep) noexcept nogil:
    cdef int index, oldest
    while count > keep:
        oldest = 0
        for index in range(count):
            if connections[index].deadline < connections[oldest].deadline:
                oldest = index
        _drop(oldest)


cdef void _drop(int index) noexcept nogil:
    """Close a connection. If its client is still sending, the kernel resets it."""
    global count
    if _refers_to(connections[index].fd, &connections[index]):
        close(connections[index].fd)
    count -= 1
    connections[index] = connections[count]


cdef bint _refers_to(int fd, const Connection* connection) noexcept nogil:
    cdef struct_stat status
    return (fstat(fd, &status) == 0 and status.st_ino == connection.inode
            and <uint64_t>status.st_dev == connection.device)


cdef bint _start_thread() noexcept nogil:
    """Start it with all signals blocked: they are meant to interrupt the server's threads."""
    cdef pthread_t thread
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    cdef bint has_started = pthread_create(&thread, NULL, _run, NULL) == 0
    pthread_sigmask(SIG_SETMASK, &previous, NULL)
    if has_started:
        pthread_detach(thread)
    return has_started


cdef void* _run(void* unused) noexcept nogil:
    global has_thread
    cdef timespec pause = timespec(0, PAUSE_NS)
    cdef int index, watched, idle_ticks = 0
    while True:
        _lock()
        _drop_oldest(_capacity())
        watched = count
        for index in range(watched):
            polled[index] = pollfd(connections[index].fd, POLLIN, 0)
        idle_ticks = 0 if watched else idle_ticks + 1
        if idle_ticks == IDLE_TICKS:
            has_thread = False
            _unlock()
            return NULL
        _unlock()
        poll(polled, min(<size_t>watched, <size_t>MAX_CONNECTIONS), TICK_MS)
        # A worker may move a connection meanwhile. That costs it a needless read, or one turn.
        for index in reversed(range(watched)):
            _lock()
            if index < count and not _tend(&connections[index], polled[index].revents):
                _drop(index)
            _unlock()
        nanosleep(&pause, NULL)


cdef bint _tend(Connection* connection, bint is_readable) noexcept nogil:
    """Discard what has arrived. False if the connection is to be closed."""
    cdef double now = _now()
    if now >= connection.deadline:
        return False
    if connection.server_fd >= 0 and _refers_to(connection.server_fd, connection):
        return True
    connection.server_fd = -1
    if is_readable:
        connection.ends_at = now + connection.quiet
    cdef bint must_end = not connection.is_ended and now >= connection.ends_at
    if not (is_readable or must_end):
        return True
    if not _refers_to(connection.fd, connection):
        return False
    if must_end:
        connection.is_ended = True
        shutdown(connection.fd, SHUT_WR)
    # With MSG_TRUNC, Linux discards TCP's data without copying it.
    cdef ssize_t size = recv(
        connection.fd, scratch, sizeof(scratch), MSG_DONTWAIT | (MSG_TRUNC if uses_linux() else 0))
    if size < 0:
        return errno == EAGAIN or errno == EINTR
    connection.bytes_left -= size
    return size > 0 and connection.bytes_left >= 0


cdef double _now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef void _lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void _unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef void _after_fork() noexcept nogil:
    """The child has no thread, and its copies would keep the parent's connections open."""
    global has_thread
    has_thread = False
    while count:
        _drop(count - 1)
    _unlock()


pthread_mutex_init(&mutex, NULL)
pthread_atfork(_lock, _unlock, _after_fork)
