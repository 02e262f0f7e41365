"""The time that one call may take, under its own timeout and the request's deadline.

The timeout bounds each step of an attempt, such as a read, and the start of every attempt. The
deadline bounds everything. Times are seconds on the real clock, as those of sockets are.
"""

import re
import time
from math import inf

from pyguard._native.base.deadlines import time_left

_LEAST = 0.001  # less is no time at all: the header cannot say it, and 0 makes a socket not block
_EARLY = 0.005  # by which a time-out may fire before it is due
_LONGEST = 86_400.0  # for the header, and for a limiter's wait
_FOR_WAITING = 0.75  # or, behind a long queue, every call would wait and then time out
_NEARLY_WHOLE = 0.9  # an attempt with this much of the timeout is judged as if it had it all


class TimeLimit:
    """What is left of a call's time. ``asked`` is a time-out header that the caller has set."""

    def __init__(self, timeout: float | None, asked: str | None = None) -> None:
        self.timeout = timeout
        self._started_at = time.monotonic()
        self._ends_at = inf if timeout is None else self._started_at + timeout
        self._asked = asked
        self._deadline_at = inf
        self._step = inf  # the most that a step of this attempt may take

    def until_deadline(self) -> float:
        left = time_left()
        left = inf if left is None else left
        self._deadline_at = time.monotonic() + left
        return left

    def until_timeout(self) -> float:
        return self._ends_at - time.monotonic()

    def is_past_deadline(self) -> bool:
        return self.until_deadline() < _LEAST

    def is_past_timeout(self) -> bool:
        return self.until_timeout() < _LEAST

    def longest_wait(self) -> float:
        """How long the call may wait before an attempt. 0 if there is no time for one."""
        left = min(self.until_timeout(), self.until_deadline())
        return min(left * _FOR_WAITING, _LONGEST) if left > _EARLY else 0.0

    def shorten_steps(self) -> None:
        """Give an attempt that starts late only what is left of the timeout."""
        self._step = self.until_timeout()

    def restore_steps(self) -> None:
        """Give each read of the body the whole timeout, however late the answer came."""
        self._step = inf

    def shortens_steps(self) -> bool:
        """Whether ``fit`` may change any time-out of this attempt."""
        return min(self._step, self.until_deadline()) < inf

    def fit(self, seconds: float | None) -> float | None:
        """The time-out for a step that starts now, and that the caller has given ``seconds``."""
        most = max(min(self._step, self.until_deadline()), _LEAST)
        return seconds if most >= (inf if seconds is None else seconds) else most

    def has_met_deadline(self) -> bool:
        """Whether a step that ends now has run into the deadline."""
        # The first test is for a fake clock, which stands still while a socket times out.
        return time.monotonic() >= self._deadline_at - _EARLY or self.until_deadline() <= _EARLY

    def was_cut_short(self) -> bool:
        """Whether a step that ends now has run out of time, with less than the timeout gives."""
        is_short = self.timeout is not None and self._step < _NEARLY_WHOLE * self.timeout
        return self.has_met_deadline() or (is_short and self.until_timeout() <= _EARLY)

    def header(self) -> str | None:
        """The milliseconds for which the caller will wait, or ``None`` if there is no bound."""
        left = min(self.until_timeout(), self.until_deadline())
        if self._asked and re.fullmatch(r"[0-9]{1,20}(\.[0-9]*)?", self._asked.strip()):
            left = min(left, self._started_at + float(self._asked) / 1000 - time.monotonic())
        return str(max(int(left * 1000), 0)) if left <= _LONGEST else None
