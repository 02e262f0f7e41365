"""The log of a task that runs in passes, and would find the same problems in each."""

import logging

from pyguard._runtime.logs import fields, logger
from pyguard.config.errors import show

_MAX_LOGGED = 20  # in one pass


class ProblemLog:
    """Logs each problem once, for as long as every pass finds it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._before, self._found = set[object](), set[object]()
        self._count = 0

    def add(self, message: str, about: object = None, level: int = logging.ERROR) -> None:
        if (key := (message, about)) not in self._found and key not in self._before:
            self._count += 1
            if self._count <= _MAX_LOGGED:
                extra = fields("live_config.problem", guard=self._name, error=message)
                logger().log(level, "guard %s: %s", show(self._name), message, extra=extra)
        self._found.add(key)

    def end_pass(self) -> None:
        self._before, self._found, self._count = self._found, set(), 0
