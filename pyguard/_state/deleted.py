"""Finds a state file that was deleted while in use, so that a new worker joins the running ones.

systemd's RemoveIPC deletes it at a logout. Such a file cannot be given its name back, but Linux can
open it through the descriptor of a process that has it. Where /proc does not show that process, as
from another container, nothing is found.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from pyguard._native.shm.locks import IN_USE_BYTE


def deleted_but_in_use(path: str) -> Iterator[str]:
    """Paths that lead to the file which other processes opened as ``path``."""
    directory, name = os.path.split(path)
    target = f"{os.path.join(os.path.realpath(directory), name)} (deleted)"
    for pid in other_users():
        with suppress(OSError):
            # One that has only locked it is still starting, and is about to let it go.
            if _maps(pid, target):
                yield from _descriptors(pid, target)


def other_users() -> set[int]:
    """The other processes that have any state file in use."""
    shared = rf"(?m)POSIX +ADVISORY +READ +(\d+) \S+ {IN_USE_BYTE} {IN_USE_BYTE}$"
    found: set[int] = set()
    for _ in range(3):  # it comes a page at a time, and a lock that goes meanwhile hides another
        with suppress(OSError), open("/proc/locks") as locks:
            found.update(map(int, re.findall(shared, locks.read())))
    return found - {os.getpid()}


def _maps(pid: int, target: str) -> bool:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return os.fsencode(f" {target}\n") in maps.read()


def _descriptors(pid: int, target: str) -> Iterator[str]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(link := f"/proc/{pid}/fd/{number}") == target:
                yield link
