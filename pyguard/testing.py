"""Help for the tests of services that use pyguard."""

import functools
import mmap
from typing import Any

from pyguard._state.sandbox import Sandbox, guards_outside
from pyguard.config.durations import Duration, parse_duration
from pyguard.config.errors import ConfigError, show

# Far from zero and a round number, so that windows begin when the test does.
_START = 10**18


class FakeClock:
    """A clock that stands still until it is told to move. Forked workers share it.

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


@functools.cache
def isolate() -> None:
    """Give each ``unittest`` test fresh state, as the pytest plugin does. Call it before any guard.

        if sys.argv[1:2] == ["test"]: pyguard.testing.isolate()  # in settings.py

    Never call it in a process that serves: guards then ignore Redis and ZooKeeper.
    """
    import atexit
    import unittest

    if early := guards_outside():
        raise ConfigError(f"guard {show(early[0])} exists already; call isolate() before making it")
    sandbox = Sandbox()
    atexit.register(sandbox.close)
    # unittest has no hooks, and a runner of ours would replace the project's own.
    start_test = unittest.TestResult.startTest

    def start_afresh(self: unittest.TestResult, test: unittest.TestCase) -> None:
        sandbox.refresh()
        start_test(self, test)

    unittest.TestResult.startTest = start_afresh  # type: ignore[method-assign]
