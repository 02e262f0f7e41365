"""The first bytes of a state file: what it is, and how to read the rest."""

import os
import struct
import zlib
from functools import cache
from typing import NamedTuple, Self

from pyguard._native.host import HEADER_SIZE, LAYOUT
from pyguard.platform import boot_id

_MAGIC = b"pyguard\0"
# Every layout keeps these fields, and `keep_until` after the header, so that any release can tell
# whether another's file is still wanted.
_FIELDS = struct.Struct("<8sI36sQ16s")
_CHECKSUM = struct.Struct("<I")
_KEEP_UNTIL = struct.Struct("=Q")


@cache
def this_boot() -> bytes:
    """The monotonic clock starts again at each boot, so times from an earlier one mean nothing."""
    return boot_id()


class Header(NamedTuple):
    layout: int
    boot: bytes
    max_keys: int
    secret: bytes  # the key of the hash

    @classmethod
    def new(cls, max_keys: int) -> Self:
        return cls(LAYOUT, this_boot(), max_keys, os.urandom(16))

    @classmethod
    def read(cls, fd: int) -> Self | None:
        """``None`` if it is damaged."""
        data = os.pread(fd, HEADER_SIZE, 0)
        header = cls(*_FIELDS.unpack_from(data.ljust(HEADER_SIZE))[1:])
        return header if header.pack() == data else None

    def pack(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self)
        return (fields + _CHECKSUM.pack(zlib.crc32(fields))).ljust(HEADER_SIZE, b"\0")


def keep_until(fd: int) -> int:
    """The monotonic time after which nothing in the file matters."""
    data = os.pread(fd, _KEEP_UNTIL.size, HEADER_SIZE).ljust(_KEEP_UNTIL.size, b"\0")
    return int(_KEEP_UNTIL.unpack(data)[0])
