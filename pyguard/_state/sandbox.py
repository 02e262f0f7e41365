"""A state directory for one run of tests, which stands in for the default one.

It is named in the environment, so that the processes that tests start use it too. It stands in for
a service's own ``state_dir`` as well, but not for one that a test has made. A guard that is made
after a test changed PYGUARD_STATE_DIR is outside it.
"""

import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress

from pyguard._native.shm.host import Host
from pyguard._runtime.logs import logger
from pyguard._state.directory import file_name
from pyguard._state.header import Header
from pyguard._state.mapped import mapped_at, opening
from pyguard._state.read_only import state_files
from pyguard._state.renewal import move, renew, renew_file
from pyguard.config.errors import show

_VARIABLES = ("PYGUARD_STATE_DIR", "PYGUARD_SANDBOX")
_RUN = "PYGUARD_SANDBOX_RUN"  # when it began, and then where its tests make directories
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")

_private: weakref.WeakSet[Host] = weakref.WeakSet()  # they cannot be found in a directory
_outside: weakref.WeakKeyDictionary[Host, str] = weakref.WeakKeyDictionary()
_open: list["Sandbox"] = []


def _is_in_force() -> bool:
    """Puts it back in the environment, if a test has cleared that, as ``patch.dict`` can."""
    if _open and not any(name in os.environ for name in _VARIABLES):
        _open[-1]._announce()
    directory, sandbox = map(os.environ.get, _VARIABLES)
    return bool(sandbox) and directory == sandbox


def name_inside(guard: str, state_dir: str | None) -> str | None:
    """What a guard's state is called in the sandbox; ``None`` if it is outside."""
    if not _is_in_force():
        return None
    if state_dir is None:
        return guard
    directory = os.path.realpath(os.path.expanduser(state_dir))
    began, *roots = os.environ.get(_RUN, "0").split(os.pathsep)
    is_temporary = any(
        f"{directory}/".startswith(f"{os.path.realpath(root)}/") for root in (*_TEMPORARY, *roots)
    )
    if is_temporary and not _is_older_than(f"{directory}/{file_name(guard)}", int(began)):
        return None
    return f"{guard} in {directory}"


def _is_older_than(path: str, wall_time: int) -> bool:
    """False if there is none, or this process is using it."""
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


def note_host(host: Host, guard: str, *, is_private: bool) -> None:
    if is_private:
        _private.add(host)
    elif not _is_in_force():
        _outside[host] = guard


def note_ignored(guard: str, setting: str) -> None:
    """Say that a guard in the sandbox does without its ``redis`` or its ``zookeeper``."""
    report = _open[-1].report if _open else _log
    report(
        f"guard {show(guard)}: {setting}= is ignored under pyguard's test isolation; to use it, "
        "give the guard a state_dir of the test's own"
    )


def _log(message: str) -> None:
    logger().warning("%s", message)


def guards_outside() -> list[str]:
    """The names of the open guards that were made with no sandbox in force."""
    return sorted(guard for host, guard in list(_outside.items()) if host.attached)


class Sandbox:
    """Nothing is made on disk until a guard needs it."""

    def __init__(self, report: Callable[[str], object] = _log) -> None:
        import tempfile

        self.report = report
        self._before = {name: os.environ.get(name) for name in (*_VARIABLES, _RUN)}
        self._run = [str(time.time_ns()), tempfile.gettempdir()]
        # Not /dev/shm: a container's has no room for parallel workers, or a killed run's files.
        self._enter(os.path.join(tempfile.gettempdir(), f"pyguard-tests-{os.urandom(8).hex()}"))
        _open.append(self)

    def note_temporary(self, directory: str) -> None:
        """Tests make their own directories there too."""
        self._run.append(os.path.abspath(directory))
        os.environ[_RUN] = os.pathsep.join(self._run)

    def refresh(self) -> None:
        """Make all of its state as new."""
        if self._owner != os.getpid():
            self._leave_parent()
        for path in self._files():
            renew_file(path)
        for host in _private_hosts():
            renew(host)

    def close(self) -> None:
        import shutil

        _open.remove(self)
        if self._owner == os.getpid():
            shutil.rmtree(self._directory, ignore_errors=True)
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _enter(self, directory: str) -> None:
        self._directory, self._owner = directory, os.getpid()
        self._announce()

    def _announce(self) -> None:
        os.environ.update(dict.fromkeys(_VARIABLES, self._directory))
        os.environ[_RUN] = os.pathsep.join(self._run)

    def _files(self) -> list[str]:
        with suppress(FileNotFoundError):
            return state_files(self._directory)
        return []

    def _leave_parent(self) -> None:
        """A forked worker of a parallel run must not share, or reset, its siblings' state."""
        inherited = self._files()
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        _remove_those_of_the_dead(self._directory)
        # Inside the parent's, which clears up: such workers end without running exit hooks.
        self._enter(os.path.join(self._directory, f"{os.getpid()}-{os.urandom(8).hex()}"))
        os.mkdir(self._directory, 0o700)
        for path in inherited:
            if host := mapped_at(path):
                move(host, os.path.join(self._directory, os.path.basename(path)))
        for host in _private_hosts():
            move(host, None)


def _remove_those_of_the_dead(parent: str) -> None:
    """A runner that forks for each test would otherwise leave a state file on disk for each."""
    import shutil

    for name in os.listdir(parent):
        if found := re.fullmatch(r"([0-9]+)-[0-9a-f]{16}", name):
            try:
                os.kill(int(found[1]), 0)
            except ProcessLookupError:
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
            except PermissionError:  # another user has its number now
                pass


def _private_hosts() -> list[Host]:
    return [host for host in list(_private) if host.attached]
