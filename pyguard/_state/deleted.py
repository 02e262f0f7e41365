"""Finds a state file that was deleted while in use, so that a new worker joins the running ones.

systemd's RemoveIPC deletes it at a logout. Such a file cannot be given its name back, but Linux can
open it through the descriptor of a process that has it. Where /proc does not show that process, as
from another container, nothing is found.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from pyguard._native.shm.locks import IN_USE_BYTE
from pyguard._state.directory import FILE_NAME


def deleted_files(directory: str) -> Iterator[tuple[str, int]]:
    """The real path of each deleted state file of this directory, and a process that maps it.

    A process that has only locked such a file is still starting, and is about to close it.
    """
    pattern = rf"(?m) ({re.escape(os.path.realpath(directory))}/{FILE_NAME}) \(deleted\)$"
    for pid in _lock_holders():
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            yield from {(found[1], pid) for found in re.finditer(pattern, os.fsdecode(maps.read()))}


def links_to_deleted(path: str) -> Iterator[str]:
    """Links in /proc to the deleted file that other processes opened as ``path``."""
    directory, name = os.path.split(path)
    for real_path, pid in deleted_files(directory):
        if os.path.basename(real_path) == name:
            for link in glob.glob(f"/proc/{pid}/fd/*"):
                with suppress(OSError):
                    if os.readlink(link) == f"{real_path} (deleted)":
                        yield link


def _lock_holders() -> set[int]:
    """The other processes that have any state file in use."""
    shared = rf"(?m)POSIX +ADVISORY +READ +(\d+) \S+ {IN_USE_BYTE} {IN_USE_BYTE}$"
    found: set[int] = set()
    for _ in range(3):  # read a page at a time, so a lock that ends meanwhile can hide another
        with suppress(OSError), open("/proc/locks") as locks:
            found.update(map(int, re.findall(shared, locks.read())))
    return found - {os.getpid()}
