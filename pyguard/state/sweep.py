"""Removes the state files that nobody uses any more."""

import os
import re
import stat
import time
from contextlib import suppress

from pyguard._native.mapping import IN_USE_BYTE
from pyguard.platform import clock_offset
from pyguard.state.directory import FILE_NAME
from pyguard.state.header import Header, keep_until
from pyguard.state.locks import is_still_at, try_lock
from pyguard.state.mapped import mapped

_GRACE_SECONDS = 60  # for a file whose maker has yet to lock it


def sweep(directory: str) -> None:
    """Remove each file that no process has open, and in which every bucket has refilled."""
    for name in os.listdir(directory):
        if re.fullmatch(FILE_NAME, name):
            with suppress(OSError):
                _remove_if_spent(os.path.join(directory, name))


def _remove_if_spent(path: str) -> None:
    status = os.lstat(path)
    # Closing a second descriptor of a file that this process has mapped would drop its locks.
    if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode) or mapped(status):
        return
    if time.time() - status.st_mtime < _GRACE_SECONDS:
        return
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        # Asked first too, so that a guard that is starting is not held up by the lock.
        is_ours = _is_spent(fd, path) and try_lock(fd, IN_USE_BYTE, exclusive=True)
        if is_ours and _is_spent(fd, path) and is_still_at(fd, path):
            os.unlink(path)
    finally:
        os.close(fd)


def _is_spent(fd: int, path: str) -> bool:
    header = Header.read(fd)
    if (
        header is None
        or not header.is_of_this_boot(is_in_use=False)
        or not path.endswith(".pyguard")
    ):
        return True
    return keep_until(fd) - header.clock_offset < time.monotonic_ns() - clock_offset()
