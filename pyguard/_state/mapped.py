"""The state files that this process has mapped.

A process loses its POSIX locks on a file when it closes any descriptor of that file. So it maps
each file once, and code that is about to open one looks here first, inside ``opening()``.
"""

import mmap
import os
import threading
import weakref

from pyguard._native.shm.host import Host, file_size
from pyguard._native.shm.mapping import reserve
from pyguard._state.header import Header

_hosts: weakref.WeakValueDictionary[tuple[int, int], Host] = weakref.WeakValueDictionary()
# A lock for each pid, since a fork may come while another thread holds the parent's.
_opening: dict[int, threading.RLock] = {}


def opening() -> threading.RLock:
    """The lock that a thread holds while it looks for a state file and opens it."""
    return _opening.setdefault(os.getpid(), threading.RLock())


def mapped(status: os.stat_result) -> Host | None:
    host = _hosts.get((status.st_dev, status.st_ino))
    return host if host is not None and host.attached else None


def mapped_at(path: str) -> Host | None:
    try:
        return mapped(os.lstat(path))
    except FileNotFoundError:
        return None


def _absolute(path: str | None) -> bytes:
    """The absolute path, or empty for an anonymous file."""
    return os.fsencode(os.path.realpath(path)) if path else b""


def map_file(fd: int, header: Header, path: str | None = None) -> Host:
    """Allocate and map a state file. On success the host owns the descriptor."""
    # A trial mapping: an allocated file that is too big to map could never be resized.
    mmap.mmap(-1, file_size(header.max_keys), mmap.MAP_PRIVATE, prot=0).close()
    reserve(fd, file_size(header.max_keys))
    status = os.fstat(fd)
    host = Host(fd, header.pack(), header.max_keys, header.secret, _absolute(path))
    host.use()
    _hosts[status.st_dev, status.st_ino] = host
    return host


def remap(host: Host, fd: int, path: str | None) -> None:
    """Move a host to an empty file. On success it owns the descriptor."""
    reserve(fd, file_size(host.max_keys))
    status = os.fstat(fd)
    host.move(fd, _absolute(path))
    for identity in [identity for identity, each in _hosts.items() if each is host]:
        del _hosts[identity]
    _hosts[status.st_dev, status.st_ino] = host
