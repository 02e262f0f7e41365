"""Lends a fake clock to the guards in the sandbox, for one test."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from pyguard import _startup
from pyguard.config.clock import FIRST_DATE, FakeClock
from pyguard.testing._sandbox import Sandbox

# One for all tests, and never freed: the deadline of a response that is still open points into it.
_the_clock = functools.cache(FakeClock)


@contextmanager
def lent_clock(sandbox: Sandbox, start: datetime = FIRST_DATE) -> Iterator[FakeClock]:
    """Put this process's guards on a fake clock, and any that are made meanwhile.

    A guard outside the sandbox keeps its clock, since a running service may share its state.
    """
    clock = _the_clock()
    clock._restart(start)
    _switch_to(clock)
    try:
        yield clock
    finally:
        _switch_to(None)
        sandbox.refresh()  # on the real clock, all that the test has stored is in the future


def _switch_to(clock: FakeClock | None) -> None:
    _startup.sandbox_clock = clock
    for parts in _startup.opened_parts():
        if parts.directory is None and parts.settings.clock is None:
            parts.attachment.use_clock(clock._buffer if clock else None)
