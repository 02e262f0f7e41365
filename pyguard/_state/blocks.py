"""The blocks, as stored in the state file: a table with a record for each range.

A record holds the fields of a ``ConfigEntry``, whose content is an "until" in wall time.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator

from pyguard._native.gate.blocks import PAGES, Blocklist, BlockTable
from pyguard._native.shm.host import Host
from pyguard._state.live_config import FOR_EVER, ConfigEntry
from pyguard.config.errors import ConfigError

Change = tuple[bytes, bytes | None, bytes | None]  # a range, its old record and its new one

_RECORD = struct.Struct("=17sB6xQdddQ")  # `Block` in blocks.pxd
MAX_RECORDS = 32_767  # with their checksum, they fill a region of the state file


def page_of(packed: bytes) -> int:
    """Which of the entries in the fleet's store has this range."""
    return zlib.crc32(packed) % PAGES


def pack(packed: bytes, entry: ConfigEntry) -> bytes:
    content, expires, since, given, tree = entry
    ends = (0, 0) if content is None else (expires, content["until"] or 0)
    return _RECORD.pack(packed, page_of(packed), *ends, since or 0, given or 0, tree)


def unpack(record: bytes) -> tuple[bytes, ConfigEntry]:
    packed, _, expires, until, since, given, tree = _RECORD.unpack(record)
    content = {"until": until or None} if expires else None
    return packed, ConfigEntry(content, expires or FOR_EVER, since or None, given or None, tree)


def records_in(data: bytes) -> Iterator[bytes]:
    """Split a table's data, or one of its pages."""
    size = _RECORD.size
    return (data[end - size : end] for end in range(size, len(data) + 1, size))


def table_of(ranges: Iterable[bytes]) -> BlockTable:
    """Make a table of blocks that have no end."""
    entry = ConfigEntry({"until": None})
    changes: list[Change] = [(each, None, pack(each, entry)) for each in sorted(ranges)]
    return BlockTable().changed(changes, 0, False)


def update_blocks(blocklist: Blocklist, change: Callable[[BlockTable], BlockTable]) -> None:
    """Replace the table atomically. ``change`` is called again if another worker writes first."""
    while True:
        version, old = blocklist.read()
        new = change(old)
        try:
            if new.data == old.data or blocklist.replace(version, new):
                return
        except OSError as error:
            raise ConfigError(
                f"blocks cannot be stored in the state file: {error.strerror or error}; "
                "nothing has changed. Make room in the state directory"
            ) from error


def reset_blocks(host: Host, *, has_store: bool = False) -> None:
    """Remove the host's blocks, except any that are the fleet's."""

    def change(table: BlockTable) -> BlockTable:
        if not has_store:
            return BlockTable()
        return table.changed([], FOR_EVER, True)  # by then, every local one has ended

    update_blocks(Blocklist(host), change)
