"""Helpers for testing a service that uses pyguard."""

import atexit
import functools

from pyguard.config.clock import FakeClock
from pyguard.config.errors import ConfigError, show
from pyguard.testing._sandbox import Sandbox, guards_outside

__all__ = ["FakeClock", "isolate"]


@functools.cache
def isolate() -> None:
    """Give each ``unittest`` test fresh state, as the pytest plugin does. Call it before any guard.

        if sys.argv[1:2] == ["test"]:  # in settings.py
            pyguard.testing.isolate()

    Never call it in a process that serves: guards then ignore Redis and ZooKeeper.
    """
    import unittest  # not at the top, since every service imports this module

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
