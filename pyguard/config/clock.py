"""The value of a guard's ``clock`` setting. Users import it from ``pyguard.testing``."""

import mmap
from datetime import UTC, datetime
from typing import Any

from pyguard.config.durations import Duration, parse_duration
from pyguard.config.errors import read

# Far from zero and a round number, so that windows begin when the test does.
_START = 10**18
FIRST_DATE = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday, so every calendar window begins too
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _since_1970(start: object) -> int:
    if not isinstance(start, datetime) or not 1971 <= start.year <= 2500:
        raise ValueError("must be a datetime in the years 1971 to 2500")
    return parse_duration((start if start.tzinfo else start.replace(tzinfo=UTC)) - _EPOCH)


class FakeClock:
    """A clock that moves only when ``advance`` is called. Forked workers share it.

        clock = FakeClock()
        guard = Guard("api", rules=[Rule("all", rate="1/minute")], clock=clock)
        clock.advance(60)

    ``start`` is its date, for calendar windows: 1 January 2024 by default. With no zone it is UTC.
    """

    def __init__(self, start: datetime = FIRST_DATE) -> None:
        # Guards borrow this, not the view: collecting a borrowed memoryview crashes CPython.
        self._buffer: Any = mmap.mmap(-1, 16)
        self._memory = memoryview(self._buffer).cast("Q")
        self._restart(start)

    def _restart(self, start: datetime) -> None:
        self._memory[0] = _START
        self._memory[1] = (read("FakeClock", "start", start, _since_1970) - _START) % 2**64

    def advance(self, seconds: Duration) -> None:
        """Move the clock forward by a duration, such as ``60`` or ``"1h"``."""
        step = parse_duration(seconds)  # first, since another thread may advance it meanwhile
        self._memory[0] += step
