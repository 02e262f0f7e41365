"""Locks on single bytes of a state file. None of them ever blocks."""

import errno
import fcntl
import os


def try_lock(fd: int, byte: int, *, exclusive: bool) -> bool:
    try:
        fcntl.lockf(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


def is_still_at(fd: int, path: str) -> bool:
    """Whether ``path`` still names this file: it may have been replaced before we got a lock."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except FileNotFoundError:
        return False
