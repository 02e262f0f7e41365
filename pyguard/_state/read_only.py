"""Opens a state file for the command's read-only guard, which makes, repairs and resizes no file.

Nor does it lock the file as in use, so a service can always resize or remove it.
"""

import errno
import os
import re
import stat
from contextlib import ExitStack

from pyguard._native.shm.host import LAYOUT, Host, file_length, file_size
from pyguard._native.shm.locks import is_used_elsewhere
from pyguard._native.shm.mapping import reserve
from pyguard._state.deleted import deleted_files, links_to_deleted
from pyguard._state.directory import FILE_NAME
from pyguard._state.header import Header
from pyguard._state.mapped import mapped


def state_files(directory: str) -> list[str]:
    names = [name for name in sorted(os.listdir(directory)) if re.fullmatch(FILE_NAME, name)]
    return [os.path.join(directory, name) for name in names if name.endswith(".pyguard")]


def deleted_state_files(directory: str) -> list[str]:
    """The state files that were deleted from the directory, but that workers still use."""
    return sorted({path for path, _ in deleted_files(directory)})


def open_read_only(path: str, *, is_deleted: bool = False) -> tuple[Host, bool]:
    """Returns the file's host, and whether a guard is using it. Raises ``OSError``."""
    source = next(links_to_deleted(path), path) if is_deleted else path
    # A second descriptor would drop this process's locks.
    if host := mapped(os.stat(source, follow_symlinks=is_deleted)):
        return host, True
    with ExitStack() as cleanup:
        fd = os.open(source, os.O_RDWR | os.O_NONBLOCK | (0 if is_deleted else os.O_NOFOLLOW))
        cleanup.callback(os.close, fd)
        status = os.fstat(fd)
        if os.geteuid() not in (0, status.st_uid):
            raise OSError(errno.EPERM, "it belongs to another user", path)
        header = Header.read(fd) if stat.S_ISREG(status.st_mode) else None
        if header is not None and header.layout != LAYOUT:
            raise OSError(errno.EINVAL, "it is from another release of pyguard", path)
        if header is None or status.st_size < file_size(header.max_keys):
            raise OSError(errno.EINVAL, "it is damaged", path)
        is_in_use = is_used_elsewhere(fd)
        if not header.is_of_this_boot(is_in_use=is_in_use):
            raise OSError(errno.EINVAL, "it is from before the last boot", path)
        if not header.is_on_this_clock(is_in_use=is_in_use):
            raise OSError(errno.EINVAL, "it is from another time namespace", path)
        if status.st_size < file_length(header.max_keys):  # an earlier release made it
            reserve(fd, file_size(header.max_keys))
        host = Host(fd, header.pack(), header.max_keys, header.secret)
        cleanup.pop_all()
    return host, is_in_use
