"""Asks the kernel about a server's sockets. It only reads, so a reused descriptor does no harm.

Linux's structures are given here by their offsets, which are fixed: C libraries' headers lag behind
the kernel, and other systems have none. Those can say only whether a queue is empty.
"""

from libc.errno cimport ENOTSOCK, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memset
from posix.unistd cimport close

from ..base.clock cimport MILLISECOND
from ..base.platform cimport uses_linux


cdef extern from "<poll.h>":
    struct pollfd:
        int fd
        short events, revents
    const short POLLIN
    int poll(pollfd*, unsigned long, int)

cdef extern from "<sys/socket.h>":
    ctypedef unsigned int socklen_t
    struct sockaddr:
        pass
    const int AF_INET, AF_INET6, AF_UNIX, MSG_DONTWAIT, SOCK_DGRAM
    const int SOL_SOCKET, SO_ACCEPTCONN, SO_TYPE
    int socket(int, int, int)
    int getsockname(int, sockaddr*, socklen_t*)
    int getsockopt(int, int, int, void*, socklen_t*)
    ssize_t recv(int, void*, size_t, int)
    ssize_t send(int, const void*, size_t, int)

cdef extern from "<sys/un.h>":
    struct sockaddr_un:
        int sun_family
        char sun_path[1]


cdef enum:
    # Servers open their listening sockets first, so those have low numbers.
    SEARCHED = 1024
    SOME = -1
    TCP = 6
    TCP_INFO = 11
    # The 32-bit words of struct tcp_info.
    SEND_MSS = 4
    UNACKED = 6  # of a listening socket: the length of its queue
    BACKLOG = 7
    LAST_DATA_SENT = 11
    LAST_DATA_RECEIVED = 13
    DATA_SEGMENTS_OUT = 39
    INFO_WORDS = 40
    NETLINK = 16
    SOCK_DIAG = 4
    SOCK_DIAG_BY_FAMILY = 20
    SHOW_QUEUE = 0x10
    QUEUE_ATTRIBUTE = 4

cdef struct UnixQuery:  # nlmsghdr and unix_diag_req
    uint32_t size
    uint16_t kind, flags
    uint32_t sequence, port
    uint8_t family, protocol
    uint32_t states, inode, show
    uint32_t cookie[2]

cdef struct UnixReply:  # nlmsghdr, unix_diag_msg and its first attribute
    uint32_t size
    uint16_t kind, flags
    uint32_t skipped[6]
    uint16_t attribute_size, attribute
    uint32_t waiting


cdef socklen_t _tcp_info(int fd, uint32_t* info) noexcept:
    """Fill in `info`, and return how many of its words are known."""
    cdef socklen_t size = INFO_WORDS * sizeof(uint32_t)
    memset(info, 0, size)
    return size // 4 if uses_linux() and getsockopt(fd, TCP, TCP_INFO, info, &size) == 0 else 0


cdef bint read_ages(int fd, uint64_t* last_byte, uint64_t* connection) noexcept:
    """Read the age of a TCP connection's latest byte, and its own if it has sent nothing yet."""
    cdef uint32_t[INFO_WORDS] info
    cdef socklen_t known = _tcp_info(fd, info)
    if info[SEND_MSS] == 0:  # gVisor answers with zeros
        return False
    last_byte[0] = info[<int>LAST_DATA_RECEIVED] * MILLISECOND
    if known > DATA_SEGMENTS_OUT and info[<int>DATA_SEGMENTS_OUT] == 0:
        connection[0] = info[<int>LAST_DATA_SENT] * MILLISECOND
    return True


cdef long long _unix_queue_length(uint32_t inode) noexcept:
    cdef UnixQuery query
    cdef UnixReply reply
    cdef bint is_answered
    cdef int fd = socket(NETLINK, SOCK_DGRAM, SOCK_DIAG) if uses_linux() else -1
    if fd < 0:
        return SOME
    memset(&query, 0, sizeof(query))
    query.size, query.kind, query.flags = sizeof(query), SOCK_DIAG_BY_FAMILY, 1
    query.family, query.inode, query.show = AF_UNIX, inode, SHOW_QUEUE
    query.states = query.cookie[0] = query.cookie[1] = <uint32_t>-1
    is_answered = (send(fd, &query, sizeof(query), MSG_DONTWAIT) > 0
                   and recv(fd, &reply, sizeof(reply), MSG_DONTWAIT) == sizeof(reply))
    close(fd)
    if is_answered and reply.kind == SOCK_DIAG_BY_FAMILY and reply.attribute == QUEUE_ATTRIBUTE:
        return reply.waiting
    return SOME


cdef bint _is_listening(int fd) noexcept:
    cdef int answer = 0
    cdef socklen_t size = sizeof(answer)
    return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &answer, &size) == 0 and answer


def listening_sockets():
    """The descriptors of this process's listening sockets."""
    return [fd for fd in range(SEARCHED) if _is_listening(fd)]


def count_files():
    """How many of this process's descriptors are not sockets, at least."""
    cdef int fd, kind, files = 0
    cdef socklen_t size = sizeof(kind)
    for fd in range(SEARCHED):
        if getsockopt(fd, SOL_SOCKET, SO_TYPE, &kind, &size) != 0 and errno == ENOTSOCK:
            files += 1
    return files


def local_address(int fd):
    """A TCP socket's port, or a Unix socket's path as bytes. None for anything else."""
    cdef uint32_t[64] storage
    cdef unsigned char* raw = <unsigned char*>storage
    cdef sockaddr_un* address = <sockaddr_un*>storage
    cdef socklen_t size = sizeof(storage)
    if getsockname(fd, <sockaddr*>address, &size) != 0:
        return None
    if address.sun_family == AF_INET or address.sun_family == AF_INET6:
        return raw[2] << 8 | raw[3]
    return raw[2:max(size, 2)].rstrip(b"\0") if address.sun_family == AF_UNIX else None


def queue_length(int fd, uint64_t inode):
    """How many connections wait on a listening socket, or SOME if they cannot be counted."""
    cdef uint32_t[INFO_WORDS] info
    cdef pollfd readable = pollfd(fd, POLLIN, 0)
    if poll(&readable, 1, 0) <= 0 or not readable.revents & POLLIN or not _is_listening(fd):
        return 0
    if not _tcp_info(fd, info):
        return _unix_queue_length(inode)
    return <long long>info[<int>UNACKED] if info[<int>BACKLOG] else SOME
