"""The state files that this process has mapped.

Its POSIX locks on a file go when it closes any descriptor of that file. So it maps each once, and
whoever is about to open one asks here first, inside ``opening()``.
"""

import _thread
import mmap
import os
import weakref

from pyguard._native.shm.host import Host, file_size
from pyguard._native.shm.mapping import reserve
from pyguard._state.header import Header

_hosts: weakref.WeakValueDictionary[tuple[int, int], Host] = weakref.WeakValueDictionary()
# By process, since a fork may come while another thread holds it.
_opening: dict[int, _thread.RLock] = {}


def opening() -> _thread.RLock:
    return _opening.setdefault(os.getpid(), _thread.RLock())


def mapped(status: os.stat_result) -> Host | None:
    host = _hosts.get((status.st_dev, status.st_ino))
    return host if host is not None and host.attached else None


def mapped_at(path: str) -> Host | None:
    try:
        return mapped(os.lstat(path))
    except FileNotFoundError:
        return None


def _absolute(path: str | None) -> bytes:
    """The way to a file from any working directory; empty for one with no name."""
    return os.fsencode(os.path.realpath(path)) if path else b""


def map_file(fd: int, header: Header, path: str | None = None) -> Host:
    """On success the host owns the descriptor."""
    # A file that was filled and could not be mapped would stay, and could never be resized.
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
