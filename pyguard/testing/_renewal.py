"""Resets host state between tests, and gives each worker of a parallel run its own."""

import os
from contextlib import ExitStack, suppress

from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import LAYOUT, Host
from pyguard._native.shm.locks import IN_USE_BYTE
from pyguard._runtime.platform import nameless_file
from pyguard._state.blocks import reset_blocks
from pyguard._state.header import Header
from pyguard._state.live_config import update_live_config
from pyguard._state.locks import try_lock
from pyguard._state.mapped import map_file, mapped_at, opening, remap


def renew(host: Host) -> None:
    """Reset a host, and also free the slots of responses that the last test never closed."""
    update_live_config(ControlBlock(host), lambda _: {})
    reset_blocks(host)
    host.reset()
    host.free_slots()


def renew_file(path: str) -> None:
    """Reset a state file that some process is using, or delete it if none is."""
    with opening(), suppress(FileNotFoundError):
        if host := mapped_at(path):
            renew(host)
            return
        with ExitStack() as cleanup:
            fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            cleanup.callback(os.close, fd)
            header = Header.read(fd)
            if header is None or header.layout != LAYOUT:
                return
            if try_lock(fd, IN_USE_BYTE, exclusive=True):
                os.unlink(path)
                return
            host = map_file(fd, header, path)
            cleanup.pop_all()
        try:
            renew(host)
        finally:
            host.detach()


def move(host: Host, path: str | None) -> None:
    """Remap a host, in this process only, onto a new empty file: anonymous if ``path`` is None."""
    with ExitStack() as cleanup:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        fd = nameless_file() if path is None else os.open(path, flags, 0o600)
        cleanup.callback(os.close, fd)
        try_lock(fd, IN_USE_BYTE, exclusive=False)
        remap(host, fd, path)
        cleanup.pop_all()
