"""Help for the tests of services that use pyguard."""

import functools
import mmap
from typing import Any

from pyguard._state.sandbox import Sandbox, guards_outside
from pyguard.config.clock import FakeClock
from pyguard.config.durations import Duration, parse_duration
from pyguard.config.errors import ConfigError, show

__all__ = ["FakeClock", "isolate"]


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
