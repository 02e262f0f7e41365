"""As test_leaks.py, for opening a state file, its shelves, and the segment that holds a login."""

import itertools
import os

from pyguard._native.board import NoticeBoard
from pyguard._native.census import is_at_rest
from pyguard._native.host import Attachment
from pyguard._native.segment import create_segment, find_segment
from pyguard.state.file import private_host
from tests.native.test_leaks import assert_flat


def count_mappings():
    with open("/proc/self/maps") as maps:
        return sum("pyguard (deleted)" in line or "SYSV" in line for line in maps)


def test_shelves_leak_nothing():
    board, numbers = NoticeBoard(private_host(1)), itertools.count()

    def step():
        assert board.replace_manifest(board.read_manifest()[0], b"%d" % next(numbers))
        board.erase_old_manifests()
        assert is_at_rest(board.host, 1)

    assert_flat(step)


def test_tickets_and_segments_leave_no_mapping():
    def step():
        Attachment(private_host(1), None, True).heed()
        segment = create_segment(b"login", os.geteuid())
        assert find_segment(segment.number, segment.size).read() == b"login"
        assert find_segment(segment.number, segment.size + 1) is None

    before = count_mappings()
    assert_flat(step)
    assert count_mappings() <= before
