"""Removes the state files that nobody uses any more."""

import os
import re
import stat
import time
from contextlib import ExitStack, suppress

from pyguard._native.gate.blocks import Blocklist, BlockTable
from pyguard._native.gate.snapshot import is_at_rest
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import LAYOUT, Host, file_length, file_size
from pyguard._native.shm.locks import IN_USE_BYTE, is_used_elsewhere
from pyguard._runtime.platform import clock_offset
from pyguard._state.directory import FILE_NAME
from pyguard._state.header import Header, keep_until
from pyguard._state.live_config import FOR_EVER, live_entries
from pyguard._state.locks import is_still_at, try_lock
from pyguard._state.mapped import mapped

_GRACE_SECONDS = 60  # for a new file that its creator has yet to lock


def sweep(directory: str) -> None:
    """Remove each file that no process has open, and in which nothing matters any more."""
    for name in os.listdir(directory):
        if re.fullmatch(FILE_NAME, name):
            with suppress(OSError):
                _remove_if_expired(os.path.join(directory, name))


def _remove_if_expired(path: str) -> None:
    status = os.lstat(path)
    # Closing a second descriptor of a file that this process has mapped would drop its locks.
    if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode) or mapped(status):
        return
    if time.time() - status.st_mtime < _GRACE_SECONDS:
        return
    with ExitStack() as cleanup:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        cleanup.callback(os.close, fd)
        # Checked before locking too, so that a guard that is starting is not held up by the lock.
        is_locked = _is_expired(fd, path, cleanup) and try_lock(fd, IN_USE_BYTE, exclusive=True)
        if is_locked and _is_expired(fd, path, cleanup) and is_still_at(fd, path):
            os.unlink(path)


def _is_expired(fd: int, path: str, cleanup: ExitStack) -> bool:
    header = Header.read(fd)
    if (
        header is None
        or not header.is_of_this_boot(is_in_use=False)
        or not path.endswith(".pyguard")
    ):
        return True
    now = time.monotonic_ns() - clock_offset() + header.clock_offset  # on the file's clock
    if (until := keep_until(fd)) != FOR_EVER:
        return until < now
    # It has held published rules, an override or a block, so only its contents can tell.
    size = os.fstat(fd).st_size
    if header.layout != LAYOUT or size < file_size(header.max_keys) or is_used_elsewhere(fd):
        return False
    with ExitStack() as on_failure:
        on_failure.callback(os.close, copy := os.dup(fd))
        host = Host(copy, header.pack(), header.max_keys, header.secret)
        on_failure.pop_all()
    cleanup.callback(host.detach)  # not sooner, since that drops the lock
    for entry in live_entries(ControlBlock(host)).values():
        if entry.unsent_since or entry.is_in_force(now):
            return False
    # A file of release 0.1 ends before the blocks.
    blocks = Blocklist(host).read()[1] if size >= file_length(header.max_keys) else BlockTable()
    return not (blocks.count(now) or blocks.has_unsent()) and is_at_rest(host, now)
