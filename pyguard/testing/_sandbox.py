"""The sandbox: a temporary state directory that isolates one test run from real services.

Environment variables name it, so processes that tests start use it too. It replaces the default
directory and a service's own ``state_dir``, but not a ``state_dir`` that a test made. A guard made
after a test changed PYGUARD_STATE_DIR is outside it.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

from pyguard import _startup
from pyguard._native.shm.host import Host
from pyguard._runtime.logs import fields, logger
from pyguard._state.directory import file_name
from pyguard._state.header import Header
from pyguard._state.mapped import mapped_at, opening
from pyguard._state.read_only import state_files
from pyguard.config.errors import show
from pyguard.testing._renewal import move, renew, renew_file

_VARIABLES = ("PYGUARD_STATE_DIR", "PYGUARD_SANDBOX")
_RUN = "PYGUARD_SANDBOX_RUN"  # the run's start time, then its temporary directories
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")

_open: list["Sandbox"] = []  # several if pytest runs inside pytest


def _warn(message: str) -> None:
    logger().warning("%s", message, extra=fields("testing.store_ignored"))


def _is_in_force() -> bool:
    """Whether a sandbox applies. Restores its variables if a test cleared the environment."""
    if _open and not any(name in os.environ for name in _VARIABLES):
        _open[-1]._set_environment()
    directory, sandbox = map(os.environ.get, _VARIABLES)
    return bool(sandbox) and directory == sandbox


def _name_inside(guard: str, state_dir: str | None, servers: Collection[str]) -> str | None:
    """Implement ``_startup.sandbox_name``, and warn of the servers that the guard will ignore.

    Redis and ZooKeeper would remember the last test run, and a real service may be using them.
    """
    directory = state_dir and os.path.realpath(os.path.expanduser(state_dir))
    if not _is_in_force() or (directory and _belongs_to_a_test(directory, guard)):
        return None
    report = _open[-1].report if _open else _warn
    for server in servers:
        report(
            f"guard {show(guard)}: {server}= is ignored under pyguard's test isolation; to use it, "
            "give the guard a state_dir of the test's own"
        )
    return f"{guard} in {directory}" if directory else guard


def _belongs_to_a_test(directory: str, guard: str) -> bool:
    """Whether the directory is temporary, and has no state of this guard from before the run."""
    began, *roots = os.environ.get(_RUN, "0").split(os.pathsep)
    is_temporary = any(
        f"{directory}/".startswith(f"{os.path.realpath(root)}/") for root in (*_TEMPORARY, *roots)
    )
    return is_temporary and not _is_older_than(f"{directory}/{file_name(guard)}", int(began))


def _is_older_than(path: str, wall_time: int) -> bool:
    """Whether a state file was created before this time, and this process has not mapped it."""
    with opening():
        try:
            if mapped_at(path):
                return False
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            return isinstance(error, PermissionError)  # another user's, so made by no test
        with ExitStack() as cleanup, suppress(OSError):
            cleanup.callback(os.close, fd)
            return (header := Header.read(fd)) is not None and header.made_at < wall_time
        return False


def _open_hosts(*, private: bool) -> dict[Host, str]:
    """Return the hosts of this process's open guards, each with its guard's name."""
    return {
        parts.attachment.host: parts.settings.name
        for parts in _startup.opened_parts()
        if not parts.attachment.closed and _startup.has_private_memory(parts.settings) == private
    }


def guards_outside() -> list[str]:
    """Return the names of the guards that a sandbox opened now would come too late to isolate."""
    return [] if _is_in_force() else sorted(_open_hosts(private=False).values())


class Sandbox:
    """One test run's state directory. Nothing is created on disk until a guard needs it."""

    def __init__(self, report: Callable[[str], object] = _warn) -> None:
        self.report = report
        self._before = {name: os.environ.get(name) for name in (*_VARIABLES, _RUN)}
        self._run = [str(time.time_ns()), tempfile.gettempdir()]
        # Not /dev/shm: a container's has no room for parallel workers, or a killed run's files.
        self._enter(os.path.join(tempfile.gettempdir(), f"pyguard-tests-{os.urandom(8).hex()}"))
        _open.append(self)
        _startup.sandbox_name = _name_inside

    def note_temporary(self, directory: str) -> None:
        """Treat this directory as temporary too: the tests make their own inside it."""
        self._run.append(os.path.abspath(directory))
        os.environ[_RUN] = os.pathsep.join(self._run)

    def refresh(self) -> None:
        """Reset the state of every guard in the sandbox."""
        if self._pid != os.getpid():
            self._leave_parent()
        for path in self._files():
            renew_file(path)
        for host in _open_hosts(private=True):
            renew(host)

    def close(self) -> None:
        _open.remove(self)
        if self._pid == os.getpid():
            shutil.rmtree(self._directory, ignore_errors=True)
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _enter(self, directory: str) -> None:
        self._directory, self._pid = directory, os.getpid()
        self._set_environment()

    def _set_environment(self) -> None:
        os.environ.update(dict.fromkeys(_VARIABLES, self._directory))
        os.environ[_RUN] = os.pathsep.join(self._run)

    def _files(self) -> list[str]:
        with suppress(FileNotFoundError):
            return state_files(self._directory)
        return []

    def _leave_parent(self) -> None:
        """Move a forked test worker to its own directory, apart from its siblings' state."""
        inherited = self._files()
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        _reap_directories(self._directory)
        # The parent removes it along with its own, since forked workers run no exit hooks.
        self._enter(os.path.join(self._directory, f"{os.getpid()}-{os.urandom(8).hex()}"))
        os.mkdir(self._directory, 0o700)
        for path in inherited:
            if host := mapped_at(path):
                move(host, os.path.join(self._directory, os.path.basename(path)))
        for host in _open_hosts(private=True):
            move(host, None)


def _reap_directories(parent: str) -> None:
    """Remove dead workers' directories, or a runner that forks per test would fill the disk."""
    for name in os.listdir(parent):
        if found := re.fullmatch(r"([0-9]+)-[0-9a-f]{16}", name):
            try:
                os.kill(int(found[1]), 0)
            except ProcessLookupError:
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
            except PermissionError:  # another user has that process id now
                pass


if "PYGUARD_SANDBOX" in os.environ:  # a test started this process
    _startup.sandbox_name = _name_inside
