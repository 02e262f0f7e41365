"""Opens a guard's state file: makes it, repairs it or resizes it, while others do the same.

A new file gets its header under a temporary name and is then linked into place, so of several
workers that start together one wins and nobody waits. The rest of it is zeros, which every opener
reserves again: a full disk is then an error here, not a bus error under load.
"""

import errno
import os
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import LAYOUT, Host, file_size, space_needed
from pyguard._native.shm.locks import IN_USE_BYTE, REPAIR_BYTE, is_used_elsewhere
from pyguard._runtime.logs import fields, logger
from pyguard._runtime.platform import nameless_file
from pyguard._state.deleted import links_to_deleted
from pyguard._state.directory import file_name, given_directory, state_directory
from pyguard._state.header import Header, keep_until
from pyguard._state.locks import is_still_at, try_lock
from pyguard._state.mapped import map_file, mapped, opening
from pyguard._state.sweep import sweep
from pyguard.config.errors import ConfigError, show

_TIMEOUT_SECONDS = 10

# By name and given directory. A process that has since changed user could not open them again.
_opened_as_root: weakref.WeakValueDictionary[tuple[str, str], Host] = weakref.WeakValueDictionary()


def open_host(name: str, state_dir: str | None, max_keys: int, now: int | None) -> Host:
    """Open the state file of the guard ``name``. ``now`` is the time on an injected clock."""
    given = given_directory(state_dir)
    try:
        with opening():
            if os.geteuid() == 0:
                host = _opened_as_root[name, given] = _open(name, given, max_keys, now)
            elif (earlier := _opened_as_root.get((name, given))) and earlier.attached:
                host = earlier
            else:
                host = _open(name, given, max_keys, now)
    except OSError as error:
        advice = _advice(error, max_keys)
        raise ConfigError(f"guard {show(name)}: state_dir: {error}; {advice}") from error
    if host.max_keys != max_keys:
        logger().warning(
            "guard %s: max_keys stays at %d until all workers that use its state have stopped",
            show(name),
            host.max_keys,
            extra=fields("state.max_keys_kept", guard=name, max_keys=host.max_keys),
        )
    return host


def private_host(max_keys: int) -> Host:
    """Make a host in an anonymous file, which only forked children share."""
    try:
        with ExitStack() as cleanup:
            fd = nameless_file()
            cleanup.callback(os.close, fd)
            host = map_file(fd, Header.new(max_keys))
            cleanup.pop_all()
    except OSError as error:
        size = f"{space_needed(max_keys) / 1e6:.1f} MB"
        raise ConfigError(f"cannot map {size} of private state: {error}; lower max_keys") from error
    return host


def _advice(error: OSError, max_keys: int) -> str:
    size = f"{space_needed(max_keys) / 1e6:.1f} MB"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "make room, lower max_keys, or set state_dir to another"
        return f"the state directory is too full for {size}: {remedy}"
    if error.errno == errno.ENOMEM:
        return f"there is no memory for {size}: lower max_keys"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "raise the limit on open files, or close some"
    if error.errno == errno.ENOLCK:
        return "its file system cannot lock files: set state_dir to a local one"
    return "set state_dir or PYGUARD_STATE_DIR to a directory that this user can write"


def _open(name: str, given: str, max_keys: int, now: int | None) -> Host:
    directory = state_directory(given)
    path = os.path.join(directory, file_name(name))
    sweep(directory)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (host := _try_open(path, max_keys, now)) is None:
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "another process is stuck repairing the file", path)
        time.sleep(0.001)
    return host


def _try_open(path: str, max_keys: int, now: int | None) -> Host | None:
    """Try once to open the file. ``None`` if it changed or another process is changing it."""
    try:
        status = os.lstat(path)
        if host := mapped(status):
            return host
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EEXIST, "not a regular file", path)
        # Before the open too, where it would only be "permission denied".
        _check_owner(status, path)
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except FileNotFoundError:
        if host := _rejoin(path):
            return host
        with (
            _temporary_file(path, Header.new(max_keys)) as (directory, temporary),
            suppress(FileExistsError),
        ):
            os.link(temporary, os.path.basename(path), src_dir_fd=directory, dst_dir_fd=directory)
        return None
    with ExitStack() as cleanup:
        cleanup.callback(os.close, fd)
        _check_owner(os.fstat(fd), path)
        header = Header.read(fd)
        if header is None or header.layout != LAYOUT:
            _discard_damaged(fd, path)
            return None
        if not _can_read_times(fd, header, path):
            if try_lock(fd, IN_USE_BYTE, exclusive=True) and is_still_at(fd, path):
                os.unlink(path)
            return None
        resize = header.max_keys != max_keys and try_lock(fd, IN_USE_BYTE, exclusive=True)
        if not (resize or try_lock(fd, IN_USE_BYTE, exclusive=False)) or not is_still_at(fd, path):
            return None
        if resize and (not keep_until(fd) or os.fstat(fd).st_size < file_size(header.max_keys)):
            os.unlink(path)  # never used, for lack of space: the new size may fit
            return None
        host = map_file(fd, header, path)
        cleanup.pop_all()
    if not resize:
        return host
    try:
        return _resize(host, path, header._replace(max_keys=max_keys), now or time.monotonic_ns())
    finally:
        host.detach()


def _rejoin(path: str) -> Host | None:
    """Open the deleted file that other workers still use. A new file would double every limit."""
    for link in links_to_deleted(path):
        with suppress(OSError), ExitStack() as cleanup:
            if host := mapped(os.stat(link)):
                return host
            fd = os.open(link, os.O_RDWR)
            cleanup.callback(os.close, fd)
            _check_owner(os.fstat(fd), path)
            # That process may have reused the descriptor's number meanwhile.
            if (
                os.readlink(f"/proc/self/fd/{fd}").endswith(f"/{os.path.basename(path)} (deleted)")
                and (header := Header.read(fd))
                and _can_read_times(fd, header, path)
                and try_lock(fd, IN_USE_BYTE, exclusive=False)
            ):
                host = map_file(fd, header)
                cleanup.pop_all()
                logger().warning(
                    "state file %s was deleted: sharing it with the workers that still have it",
                    show(path),
                    extra=fields("state.deleted", path=path),
                )
                return host
    return None


def _can_read_times(fd: int, header: Header, path: str) -> bool:
    is_in_use = is_used_elsewhere(fd)
    if header.is_on_this_clock(is_in_use=is_in_use):
        return True
    if is_in_use:
        raise ConfigError(
            f"state file {show(path)} is in use on another monotonic clock, from another time "
            "namespace or machine; set state_dir or PYGUARD_STATE_DIR to a directory for each"
        )
    return False


def _check_owner(status: os.stat_result, path: str) -> None:
    user = os.geteuid()
    if status.st_uid not in (user, user or os.stat(os.path.dirname(path)).st_uid):
        raise OSError(errno.EPERM, "the file belongs to another user", path)


@contextmanager
def _temporary_file(path: str, header: Header) -> Iterator[tuple[int, str]]:
    """Write a header to a new file beside ``path``. Yields the directory's descriptor and the name.

    A file that root makes is given to the directory's owner. That user could redirect the path
    meanwhile, hence the descriptor.
    """
    temporary = f"{os.path.basename(path)}.{os.urandom(8).hex()}"
    directory = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        with open(fd, "wb") as file:
            if os.geteuid() == 0 and (owner := os.fstat(directory)).st_uid != 0:
                os.fchown(fd, owner.st_uid, owner.st_gid)
            file.write(header.pack())
        yield directory, temporary
    except OSError as error:
        if error.filename == temporary:
            error.filename = path
        raise
    finally:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=directory)
        os.close(directory)


def _discard_damaged(fd: int, path: str) -> None:
    if try_lock(fd, REPAIR_BYTE, exclusive=True) and is_still_at(fd, path):
        os.unlink(path)
        message = "state file %s is damaged: starting with a new one"
        logger().warning(message, show(path), extra=fields("state.damaged", path=path))


def _resize(old: Host, path: str, header: Header, now: int) -> Host:
    with _temporary_file(path, header) as (directory, temporary), ExitStack() as cleanup:
        fd = os.open(temporary, os.O_RDWR | os.O_NOFOLLOW, dir_fd=directory)
        cleanup.callback(os.close, fd)
        # Locked before the rename, or workers that want different sizes would resize it for ever.
        try_lock(fd, IN_USE_BYTE, exclusive=False)
        new = map_file(fd, header, path)
        cleanup.pop_all()
        new.inherit(old, now)
        version, config = ControlBlock(old).read_live_config()
        if version:
            ControlBlock(new).replace_live_config(version, config)
        version, blocks = ControlBlock(old).read_blocks()
        if version:
            ControlBlock(new).replace_blocks(version, blocks)
        os.replace(temporary, os.path.basename(path), src_dir_fd=directory, dst_dir_fd=directory)
    return new
