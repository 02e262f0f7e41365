"""Replies are the same however they are cut up, and junk only ends the connection."""

import socket
from contextlib import suppress
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pyguard._redis.wire import BUCKET, ServerError, Wire

PIECES = [b"$", b"-", b"+", b":", b"*", b"\r\n", b"\r", b"0", b"1", b"9" * 12, b"\xff", b"MOVED "]


def answers(data, calls, step):
    """Each reply, as `step` bytes arrive at a time. An error is its text."""
    found = []
    with socket.socket() as unconnected, suppress(ConnectionError):
        wire = Wire(SimpleNamespace(_sock=unconnected))
        wire.pending += [BUCKET.call([b"key"], []) for _ in range(calls)]
        for at in range(0, len(data), step):
            wire._unread += data[at : at + step]
            for _, reply in iter(wire.next_answer, None):
                found.append(str(reply) if isinstance(reply, ServerError) else reply)
    return found


@given(st.lists(st.lists(st.sampled_from(PIECES)).map(b"".join)), st.integers(1, 20))
def test_strings_arrive_whole(replies, step):
    data = b"".join(b"$%d\r\n%b\r\n" % (len(reply), reply) for reply in replies)
    assert answers(data, len(replies), step) == replies


@given(st.lists(st.sampled_from(PIECES), min_size=1).map(b"".join))
def test_junk_is_read_alike_however_it_arrives(data):
    assert answers(data, 2, 1) == answers(data, 2, len(data))
