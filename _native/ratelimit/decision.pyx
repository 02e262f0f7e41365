"""What a limiter tells its caller."""

cimport cython

from ..base.clock cimport as_seconds
from .bucket cimport BAN, CALENDAR, tokens_left
from .charges cimport longest_delay, until_full

from .rate import MAX_COUNT

cdef uint64_t UNLIMITED = MAX_COUNT


@cython.final
@cython.freelist(8)
cdef class Decision:
    """A limiter's answer; true when allowed.

    ``remaining`` is whole tokens. ``retry_after`` is the seconds until the same call would be
    allowed (0 if it was, ``None`` if it never will be), ``reset_after`` until the bucket is full,
    or until a calendar window ends.
    """

    @property
    def retry_after(self):
        return as_seconds(self.delay)

    @property
    def reset_after(self):
        return as_seconds(self.fill)

    def __bool__(self):
        return self.allowed

    def __reduce__(self):
        return _decision, (self.allowed, self.remaining, self.delay, self.fill)

    def __repr__(self):
        return (f"Decision(allowed={self.allowed}, remaining={self.remaining}, "
                f"retry_after={self.retry_after}, reset_after={self.reset_after})")


def _decision(allowed, remaining, delay, fill):
    cdef Decision decision = Decision.__new__(Decision)
    decision.allowed, decision.remaining = allowed, remaining
    decision.delay, decision.fill = delay, fill
    return decision


cdef Decision decide(const Charge* charges, size_t size, bint allowed, bint is_enabled):
    """Sum up one key's charges. A guard that is not enabled has full buckets."""
    cdef Decision decision = Decision.__new__(Decision)
    cdef uint64_t debt
    cdef size_t i
    decision.allowed, decision.remaining = allowed, UNLIMITED
    decision.delay = 0 if allowed else longest_delay(charges, size)
    for i in range(size):
        debt = charges[i].debt if is_enabled else 0
        if debt or charges[i].shape.kind != BAN:
            decision.remaining = min(decision.remaining, tokens_left(charges[i].shape, debt))
        if debt or is_enabled and charges[i].shape.kind == CALENDAR:
            decision.fill = max(decision.fill, until_full(&charges[i]))
    return decision
