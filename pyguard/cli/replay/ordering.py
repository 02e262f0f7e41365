"""Puts the requests of several logs in order of time, in bounded memory.

A server stamps a request when it begins and logs it when it ends, so no log is quite in order.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from pyguard.cli.replay.logs import Entry

MAX_HELD = 50_000  # lines
_HELD_FOR_MERGE = 100  # of each log, so that a stray date in the future does not hold it up
_USUAL_LINE = 500  # bytes; a longer line counts as several


def _reordered(entries: Iterable[Entry], most: int) -> Iterator[Entry]:
    held: list[Entry] = []
    room = most
    for entry in entries:
        heapq.heappush(held, entry)
        room -= 1 + entry[3] // _USUAL_LINE
        while room < 0:
            entry = heapq.heappop(held)
            room += 1 + entry[3] // _USUAL_LINE
            yield entry
    held.sort(reverse=True)
    while held:
        yield held.pop()


def in_order(logs: Sequence[Iterable[Entry]]) -> Iterator[Entry]:
    """An entry that is over ``MAX_HELD`` lines late still comes out late."""
    if len(logs) > 1:
        logs = [heapq.merge(*(_reordered(log, _HELD_FOR_MERGE) for log in logs))]
    return _reordered(logs[0], MAX_HELD)
