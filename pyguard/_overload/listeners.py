"""Finds the listening sockets on which requests reach this process."""

import os

from pyguard._native.base.syscalls import identity
from pyguard._native.overload.sockets import listening_sockets, local_address, queue_length

Address = int | bytes  # a port, or the path of a Unix socket


def address_in(scope: object) -> Address | None:
    """The address in an ASGI scope's ``server``. Some servers give none for a Unix socket."""
    match scope:
        case {"server": [str(), int() | str() as port]} if str(port).isdecimal():
            return int(port)
        case {"server": [str(path), None]}:
            return os.fsencode(path)
    paths = [each for each in map(local_address, listening_sockets()) if isinstance(each, bytes)]
    return paths[0] if len(paths) == 1 else None


class Listeners:
    """Only those that a request has come through: another's queue may never be served at all."""

    def __init__(self) -> None:
        self._addresses: set[Address | None] = {None}
        self._inodes: dict[int, int] = {}  # by descriptor

    def add(self, address: Address | None) -> None:
        if address not in self._addresses and len(self._addresses) < 64:
            self._addresses.add(address)
            found = [fd for fd in listening_sockets() if local_address(fd) == address]
            self._inodes = self._inodes | {fd: its[1] for fd in found if (its := identity(fd))}

    @property
    def inode(self) -> int:
        """A number that every process with the same sockets agrees on, or 0 if there are none."""
        return min(self._inodes.values(), default=0)

    def lengths(self) -> list[int]:
        return [queue_length(fd, inode) for fd, inode in self._inodes.items()]
