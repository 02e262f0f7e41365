"""The first bytes of a state file: what it is, and how to read the rest."""

import os
import struct
import time
import zlib
from typing import NamedTuple, Self

from pyguard._native.shm.host import HEADER_SIZE, LAYOUT
from pyguard._runtime.platform import boot_id, clock_offset

_MAGIC = b"pyguard\0"
# Every layout keeps these fields, and `keep_until` after the header, so that any release can tell
# whether another release's file may be removed.
_FIELDS = struct.Struct("<8sI36sqqqQ16s")
_CHECKSUM = struct.Struct("<I")
_SAME_START_SECONDS = 5


def _booted_at() -> int:
    return (time.time_ns() - time.monotonic_ns() + clock_offset()) // 10**9


class Header(NamedTuple):
    layout: int
    boot: bytes  # zeros if the machine did not say
    booted_at: int  # wall time, in seconds
    clock_offset: int
    made_at: int  # wall time, in nanoseconds
    max_keys: int
    secret: bytes  # the key of the hash

    @classmethod
    def new(cls, max_keys: int) -> Self:
        clock = boot_id(), _booted_at(), clock_offset()
        return cls(LAYOUT, *clock, time.time_ns(), max_keys, os.urandom(16))

    @classmethod
    def read(cls, fd: int) -> Self | None:
        """Read a file's header. ``None`` if it is damaged."""
        data = os.pread(fd, HEADER_SIZE, 0)
        header = cls(*_FIELDS.unpack_from(data.ljust(HEADER_SIZE))[1:])
        return header if header.pack() == data else None

    def is_of_this_boot(self, *, is_in_use: bool) -> bool:
        """Whether the file was made since the boot. If not, its monotonic times mean nothing.

        A sandbox may hide the boot's id, and some containers make up their own. So the time of the
        boot is checked too, though it moves when the wall clock is set.
        """
        boot, is_near = boot_id(), abs(self.booted_at - _booted_at()) <= _SAME_START_SECONDS
        if any(self.boot) and any(boot):
            return self.boot == boot or (is_in_use and is_near)
        return is_in_use or is_near

    def is_on_this_clock(self, *, is_in_use: bool) -> bool:
        return self.clock_offset == clock_offset() and self.is_of_this_boot(is_in_use=is_in_use)

    def pack(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self)
        return (fields + _CHECKSUM.pack(zlib.crc32(fields))).ljust(HEADER_SIZE, b"\0")


def keep_until(fd: int) -> int:
    """The monotonic time after which nothing in the file matters."""
    return int.from_bytes(os.pread(fd, 8, HEADER_SIZE), "little")
