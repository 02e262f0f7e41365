"""Junk that is near enough to the truth to get past a parser's first check."""

import re
import struct
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st

# These examples take milliseconds each. HYPOTHESIS_PROFILE=thorough runs 50 times as many.
few = settings(max_examples=settings().max_examples // 5)

NUMBERS = st.one_of(
    st.integers(0, 3),
    st.integers(1, 23).flatmap(lambda digits: st.integers(10 ** (digits - 1), 10**digits - 1)),
    st.sampled_from([-1, 2**31, 2**53, 2**63, 2**64, 10**15 - 1, 10**400]),
).map(b"%d".__mod__)
WORDS = NUMBERS | st.sampled_from(
    [b"", b" ", b"\n", b"-", b",", b".", b"%", b"\0", b"\xff", b"nan", b"1e999", b"f" * 28, b"{}"]
)
TEXT = st.lists(WORDS, max_size=5).map(b" ".join)
DOUBLES = st.floats() | st.floats(0, 1e8) | NUMBERS.map(float)
# What follows "-" is an error. The last three are not Redis's protocol.
LINES = [
    "+OK",
    "-",
    "-ERR é",
    "-NOSCRIPT",
    "-LOADING",
    "-NOAUTH",
    "*-1",
    ":x",
    "$x",
    "HTTP/1.1",
]
VALUES = st.recursive(
    st.none() | st.integers(-2, 20_000) | TEXT | st.sampled_from(LINES),
    lambda values: st.lists(values, max_size=4),
    max_leaves=8,
)


class Instead(NamedTuple):
    reply: object

    def __call__(self, truth):
        return self.reply


class OtherDoubles(NamedTuple):
    """Some of a reply's doubles, by their places, are replaced."""

    doubles: dict[int, float]

    def __call__(self, truth):
        reply = bytearray(truth)
        for place, double in self.doubles.items():
            struct.pack_into("<d", reply, place * 8 % len(reply), double)
        return bytes(reply)


class OtherWords(NamedTuple):
    """Some of a text's words and separators, by their places, are replaced."""

    words: dict[int, bytes]

    def __call__(self, truth):
        words = re.split(rb"(\W)", truth if isinstance(truth, bytes) else truth[1:].encode())
        for place, word in self.words.items():
            words[place % len(words)] = word
        return b"".join(words)


PLACES = st.integers(0, 99)
OTHER_DOUBLES = st.dictionaries(PLACES, DOUBLES, min_size=1).map(OtherDoubles)
OTHER_WORDS = st.dictionaries(PLACES, WORDS, min_size=1, max_size=3).map(OtherWords)
OTHER_REPLIES = VALUES.map(Instead)
