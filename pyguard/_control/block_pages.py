"""Blocks in the fleet's store, where each of 64 entries is a *page* of ranges.

A page is only a container: each range in it has a version of its own. So a new host reads 64
entries and not 10,000, and after a change a host reads and merges one page.

    {"ranges": {"203.0.113.0/24": [VERSION, UNTIL]}, "latest": ["203.0.113.0/24"]}

The ranges in "latest" came with the page's last write. Their version is the page's if that is more,
since the store's clock is known only after a write. A block that has ended is its own withdrawal,
and one that was lifted has an UNTIL of 0.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pyguard._control.entries import BLOCKS, KINDS
from pyguard._control.merge import Record, is_stale
from pyguard._control.store import Content, Stored, Write
from pyguard._native.gate.blocks import PAGES
from pyguard._state.blocks import page_of
from pyguard._state.live_config import expiry
from pyguard.config.errors import show
from pyguard.config.ranges import parse_range, range_text

PAGE_SUBJECTS = [f"{BLOCKS}{page:02x}" for page in range(PAGES)]

_SKEW_SECONDS = 60  # a block has ended for every host this long after its end


def subject_of(packed: bytes) -> str:
    return BLOCKS + range_text(packed)


def has_ended(content: Content, wall: float) -> bool:
    until = content["until"] if content else 0
    return until is not None and until + _SKEW_SECONDS < wall


def read_page(
    page: int, stored: Stored | None, wall: float, now: int
) -> tuple[dict[str, Record], dict[str, bytes]]:
    """Return a page's records and their ranges, both by subject. Raises ``ValueError``."""
    if stored and stored.problem:
        raise ValueError(stored.problem)
    if stored is None or stored.data is None:
        return {}, {}
    content = KINDS[BLOCKS].parse(stored.data)
    latest, records, ranges = set(content["latest"]), {}, {}
    for text, (version, until) in content["ranges"].items():
        try:
            packed = parse_range(text)
        except ValueError as error:
            raise ValueError(f"{show(text)}: {error}") from None
        if page_of(packed) != page:
            raise ValueError(f"{show(text)} belongs in {PAGE_SUBJECTS[page_of(packed)]}")
        ranges[subject := subject_of(packed)] = packed
        version = max(version, stored.version) if text in latest else version
        if has_ended(block := {"until": until}, wall):
            records[subject] = Record(version, None)
        else:
            records[subject] = Record(version, block, expiry(until, now))
    return records, ranges


def page_with(
    records: Mapping[str, Record], writes: Sequence[Write], wall: float
) -> dict[str, Any]:
    """Return the content of a page after these writes, less its oldest withdrawals."""
    kept = {**records, **{each.subject: Record(each.version, each.content) for each in writes}}
    latest = {each.subject for each in writes if not each.is_exact}
    withdrawn = sorted(
        (-its.version, subject)
        for subject, its in kept.items()
        if its.content is None and subject not in latest
    )
    room = KINDS[BLOCKS].withdrawals - sum(kept[each].content is None for each in latest)
    for position, (negated, subject) in enumerate(withdrawn):
        if position >= room or is_stale(-negated, wall):
            del kept[subject]
    return {
        "ranges": {
            subject.removeprefix(BLOCKS): [its.version, its.content["until"] if its.content else 0]
            for subject, its in kept.items()
        },
        "latest": sorted(subject.removeprefix(BLOCKS) for subject in latest),
    }
