"""Whatever the fleet's store holds or replies, reading it ends, with a result or a clear error."""

import json
from contextlib import suppress
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard._control.block_pages import page_with, read_page
from pyguard._control.entries import encode
from pyguard._control.redis.store import _fields
from pyguard._control.store import Stored
from pyguard._control.stored_rules import size_of_change
from pyguard._redis.wire import WrongReply
from pyguard._state.blocks import page_of
from pyguard.config.ranges import parse_range

RANGE, WALL = "203.0.113.0/24", 1.8e9
NUMBERS = st.sampled_from([None, True, 0, 7, -1, 1.5, 2e9, 10**15, 10**400, float("nan"), "1", []])
NAMES = st.sampled_from([RANGE, f" {RANGE}", "::ffff:203.0.113.0/120", "10.0.0.0/8", "\ud800"])


def records_in(data):
    return read_page(page_of(parse_range(RANGE)), Stored(5, data), WALL, 10**12)[0]


@given(st.dictionaries(NAMES, st.tuples(NUMBERS, NUMBERS), max_size=2), st.lists(NAMES | NUMBERS))
def test_page_of_blocks_is_rejected_or_can_be_stored_again(ranges, latest):
    records = {}
    with suppress(ValueError):
        records = records_in(json.dumps({"format": 1, "ranges": ranges, "latest": latest}).encode())
    again = records_in(encode(page_with(records, [], WALL)))
    assert again.items() <= records.items()
    assert {subject for subject, its in records.items() if its.content} <= again.keys()


def test_reply_with_a_negative_length_is_not_read_for_ever():
    with pytest.raises(WrongReply):
        list(islice(_fields(b"-5 0\n"), 10))


@pytest.mark.timeout(60)
def test_megabyte_of_damaged_notes_is_a_large_change():
    """A request measures a change before anything has checked it."""
    damaged = "%22existing%22" * 70_000
    assert size_of_change("{}", damaged) == len(damaged)
