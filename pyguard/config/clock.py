"""The value of a guard's ``clock`` setting. Users import it from ``pyguard.testing``."""

import mmap
from typing import Any

from pyguard.config.durations import Duration, parse_duration

# Far from zero and a round number, so that windows begin when the test does.
_START = 10**18


class FakeClock:
    """A clock that moves only when ``advance`` is called. Forked workers share it.

    clock = FakeClock()
    guard = Guard("api", rules=[Rule("all", rate="1/minute")], clock=clock)
    clock.advance(60)
    """

    def __init__(self) -> None:
        # Guards borrow this, not the view: collecting a borrowed memoryview crashes CPython.
        self._buffer: Any = mmap.mmap(-1, 8)
        self._memory = memoryview(self._buffer).cast("Q")
        self._memory[0] = _START

    def advance(self, seconds: Duration) -> None:
        self._memory[0] += parse_duration(seconds)
