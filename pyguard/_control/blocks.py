"""Blocks and unblocks address ranges in the state file, from where they are sent to the fleet."""

import atexit
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from pyguard._control.publisher import Publisher, parse_length
from pyguard._native.gate.blocks import Blocklist, BlockTable
from pyguard._native.gate.gate import Gate
from pyguard._native.gate.snapshot import count_blocked
from pyguard._runtime.logs import fields, logger
from pyguard._state.blocks import (
    MAX_RECORDS,
    Change,
    pack,
    records_in,
    table_of,
    unpack,
    update_blocks,
)
from pyguard._state.live_config import FOR_EVER, ConfigEntry
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.guard import GuardSettings
from pyguard.config.ranges import MAX_BLOCKS, parse_range, parse_ranges, range_text
from pyguard.config.values import optional

# A wait for the store takes up to 50 ms, which would make minutes of a loop over a long list.
_LOOP_GAP = 0.1  # calls that follow each other within this many seconds are a loop
_LOOP_WAITS = 1.0  # once a loop has waited for this long, it waits only this often


class Blocks:
    """A guard's blocks: those in its settings, and the live ones of its host."""

    def __init__(self, settings: GuardSettings, gate: Gate, publisher: Publisher) -> None:
        self._owner = f"guard {show(settings.name)}"
        self._ipv6_prefix = settings.ipv6_prefix
        self._attachment = gate.attachment
        self._list: Blocklist = gate.blocklist
        self._list.fixed = table_of(settings.blocks)
        self._list.on_damage = partial(_log_damage, settings.name)
        self._publisher = publisher
        self._returned_at = self._waited_at = -math.inf
        self._loop_waited = 0.0
        self._was_sent = False  # the last change that was waited for

    def block(self, ranges: object, length: object = None) -> bool:
        """See ``Guard.block``."""
        parsed = self._parse("block", ranges)
        return self.add(parsed, read(self._owner, "duration", length, optional(parse_length)))

    def unblock(self, ranges: object) -> bool:
        return self.remove(self._parse("unblock", ranges))

    def _parse(self, call: str, ranges: object) -> list[bytes]:
        def parse(value: object) -> list[bytes]:
            if value is None:  # not an empty list, but the address of a client that has none
                parse_range(value)
            return parse_ranges(value, self._ipv6_prefix)

        return read(self._owner, call, ranges, parse)

    def add(self, ranges: Sequence[bytes], length: int | None) -> bool:
        until = None if length is None else round(time.time() + length / 1e9, 3)
        expires = FOR_EVER if length is None else self._attachment.now() + length
        return self._publish(sorted(set(ranges)), ConfigEntry({"until": until}, expires))

    def remove(self, ranges: Sequence[bytes]) -> bool:
        return self._publish(sorted(set(ranges)), ConfigEntry(None))

    def _publish(self, ranges: list[bytes], entry: ConfigEntry) -> bool:
        if not self._attachment.enabled:
            return False
        has_store = self._publisher.store is not None
        entry = entry._replace(unsent_since=time.time() if has_store else None)
        olds: list[bytes | None] = []
        changes: list[Change] = []

        def change(table: BlockTable) -> BlockTable:
            nonlocal olds, changes
            # Packing a long list again for each retry would lose every race to a busy writer.
            if (found := [*map(table.get, ranges)]) != olds:
                olds, changes = found, [*map(partial(_change_to, entry), ranges, found)]
            now = self._attachment.now()
            new = table.changed(changes, now, has_store)
            if new.size > MAX_RECORDS:  # drop what has ended; the sync restores the latest of that
                new = table.changed(changes, now, False)
            if entry.content is None:
                self._check_lifted(ranges, table, new, now)
            elif new.size > MAX_BLOCKS and new.count(now) > max(MAX_BLOCKS, table.count(now)):
                raise ConfigError(
                    f"{self._owner}: at most {MAX_BLOCKS:,} ranges can be blocked at once, and "
                    f"this would make {new.count(now):,}; unblock some, or block wider ranges"
                )
            return new

        update_blocks(self._list, change)
        self._attachment.refresh()  # which starts the background work
        return not has_store or self._send(ranges)

    def _check_lifted(
        self, ranges: list[bytes], old: BlockTable, new: BlockTable, now: int
    ) -> None:
        """Reject a range that has no block of its own, and that another keeps blocked."""
        for packed in ranges:
            if (record := old.get(packed)) and unpack(record)[1].is_in_force(now):
                continue
            if fixed := self._list.fixed.covering(packed, now):
                why = f"the guard's settings block {range_text(unpack(fixed[0])[0])}"
            elif wider := new.covering(packed, now):
                why = f"it is part of {range_text(unpack(wider[0])[0])}; unblock all of that"
            else:
                continue
            raise ConfigError(f"{self._owner}: unblock {show(range_text(packed))}: {why}")

    def _send(self, ranges: list[bytes]) -> bool:
        """Wait until the store has the change, unless the caller is in a long loop."""
        start, unsent = time.monotonic(), ranges[:]
        if start - self._returned_at > _LOOP_GAP:
            self._loop_waited = 0
        if self._loop_waited >= _LOOP_WAITS and start - self._waited_at < _LOOP_WAITS:
            self._returned_at = start
            _not_waited_for.add(self)
            return self._was_sent and self._publisher.control.connected

        def is_unsent() -> bool:
            table = self._list.read()[1]
            while unsent and not ((it := table.get(unsent[-1])) and unpack(it)[1].unsent_since):
                unsent.pop()
            return bool(unsent)

        self._was_sent = is_sent = self._publisher.wait_until_sent(is_unsent, "blocks")
        self._returned_at = self._waited_at = time.monotonic()
        self._loop_waited += self._waited_at - start
        return is_sent

    def flush(self) -> None:
        """Wait for the changes that a loop has not waited for. This process may be their sender."""
        is_due = self in _not_waited_for
        _not_waited_for.discard(self)
        if is_due and self._attachment.enabled:
            self._publisher.wait_until_sent(lambda: self._list.read()[1].has_unsent(), "blocks")

    def stats(self) -> dict[str, int]:
        ranges = self._list.read()[1].count(self._attachment.now()) + self._list.fixed.size
        return {"ranges": ranges, "refused": count_blocked(self._attachment.host)}

    def in_force(self, covering: bytes | None = None) -> list[dict[str, Any]]:
        """Describe the blocks in force, or only those that hold all of a range."""
        now, found = self._attachment.now(), []
        for source, table in ("settings", self._list.fixed), ("live", self._list.read()[1]):
            records = table.covering(covering, now) if covering else records_in(table.data)
            for packed, entry in map(unpack, records):
                if entry.content is not None and entry.is_in_force(now):
                    found.append({"range": range_text(packed), **entry.content, "from": source})
        return found


def _log_damage(guard: str) -> None:
    message = "guard %s: the blocks in its state file are damaged and lost"
    logger().error(message, show(guard), extra=fields("blocks.damaged", guard=guard))


def _change_to(entry: ConfigEntry, packed: bytes, old: bytes | None) -> Change:
    if old and entry.unsent_since:
        entry = entry._replace(given=unpack(old)[1].given)
    return packed, old, pack(packed, entry)


# Not weak: a guard that is collected would stop sending what its calls had reported as done.
_not_waited_for: set[Blocks] = set()


@atexit.register
def _flush_all() -> None:
    for blocks in list(_not_waited_for):
        blocks.flush()
