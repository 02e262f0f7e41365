"""A rate, worked out once into the integers that the bucket arithmetic needs."""

cimport cython

from math import gcd

from ..base.clock cimport SECOND
from ..shm.entry cimport LONGEST_WAIT, TICKS_MASK, YEAR, encode_span
from .bucket cimport BAN, CALENDAR

MAX_RATES = RATES_PER_LIMIT
MAX_WAIT = LONGEST_WAIT
MAX_BAN = YEAR
MAX_COUNT = 100_000_000_000_000
cdef object LONGEST_FILL = 50 * 365 * 86400 * SECOND


cdef object _ticks_per_ns(count, period, finest):
    """Choose a tick in which costs of four decimals are exact, or failing that, whole tokens."""
    for_parts = count * 10_000 // gcd(count * 10_000, period)
    if for_parts <= finest:
        return for_parts
    for_tokens = count // gcd(count, period)
    return finest - finest % for_tokens or finest


@cython.final
cdef class Calendar:
    """The windows of one unit in one time zone.

    ``find(second)`` returns the start and end of the window that holds that second since 1970, and
    a number that names it.
    """

    def __init__(self, find):
        self.find = find


@cython.final
cdef class Rate:
    """``count`` tokens every ``period`` nanoseconds, or in each window of ``calendar``.

    ``label`` names it in headers.
    """

    def __init__(self, count, period, burst, bytes label not None, Calendar calendar=None):
        seconds = -(-period // SECOND)
        self.count = count
        self.label = label
        self.policy = b"%b;q=%d;w=%d" % (
            label, min(count * seconds * SECOND // period, MAX_COUNT), seconds)
        self.shape.period = period
        self.shape.ticks_per_ns = self.shape.token = self.shape.span = 1
        if calendar is not None:
            self.calendar, self.shape.kind = calendar, CALENDAR
            # A token is the same under every count, so a new count keeps the tokens used.
            self.shape.burst, self.shape.token = count, 10_000
            self.shape.capacity = self.shape.token * count
            self.shape.deepest = 2 * self.shape.token * MAX_COUNT
        if count == 0 or calendar is not None:
            return
        fill = period * burst // count
        if fill > LONGEST_FILL:
            raise ValueError("the bucket would take more than 50 years to fill")
        # The deepest debt plus any price must fit in 64 bits.
        finest = min(TICKS_MASK + 1, (1 << 62) // (fill + LONGEST_WAIT))
        ticks_per_ns = _ticks_per_ns(count, period, finest)
        token = -(-period * ticks_per_ns // count)  # rounded up, so it never admits too many
        if token * count * 10_000 >= period * ticks_per_ns * 10_001:
            raise ValueError("too fast to count to within 0.01%; use a rounder number")
        self.shape.burst = burst
        self.shape.ticks_per_ns = ticks_per_ns
        self.shape.token = self.shape.interval = token
        self.shape.capacity = token * burst
        self.shape.deepest = token * burst // ticks_per_ns + LONGEST_WAIT + 1
        self.shape.span = self.shape.code = encode_span(fill)

    @property
    def period(self):
        return self.shape.period


cdef Rate _BAN = Rate(0, SECOND, 0, b"")
_BAN.shape.kind, _BAN.shape.deepest = BAN, YEAR
_BAN.count = _BAN.shape.burst = _BAN.shape.capacity = 1
_BAN.shape.period = 0  # which no rate has. A ban outlasts a change of its rule's `ban`.


cdef Rate ban_rate():
    """The rate of every ban: one token of one nanosecond, so that its debt is its delay."""
    return _BAN


cdef double checked_cost(object cost) except -1:
    cdef double tokens
    try:
        tokens = cost
    except OverflowError:
        tokens = 1e300 if cost > 0 else -1
    if not tokens >= 0:
        raise ValueError("a cost must be a number, 0 or more")
    return tokens
