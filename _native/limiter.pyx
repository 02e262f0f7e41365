"""Rate limits for use outside a request."""

cimport cython
from cpython.unicode cimport PyUnicode_CheckExact
from libc.stdint cimport uint64_t

from .bucket cimport LONGEST_WAIT, time_to_fill, tokens_left
from .charges cimport Charge, longest_delay, look_all, prepare, refund, take_all, undo_all
from .clock cimport NEVER, as_seconds
from .host cimport Attachment
from .keyhash cimport hash_plain, hash_text, plain_key
from .layout cimport REFUSED, SERVED
from .rate cimport MOST_RATES, Rate, checked_cost
from .records cimport Record, count

cdef object ONE = 1


@cython.final
@cython.freelist(8)
cdef class Decision:
    """A limiter's answer; true when allowed.

    ``remaining`` is whole tokens. ``retry_after`` is the seconds until the same call would be
    allowed (0 if it was, ``None`` if it never will be), ``reset_after`` until the bucket is full.
    """

    cdef readonly bint allowed
    cdef readonly uint64_t remaining
    cdef uint64_t delay, fill

    @property
    def retry_after(self):
        return as_seconds(self.delay)

    @property
    def reset_after(self):
        return as_seconds(self.fill)

    def __bool__(self):
        return self.allowed

    def __repr__(self):
        return (f"Decision(allowed={self.allowed}, remaining={self.remaining}, "
                f"retry_after={self.retry_after}, reset_after={self.reset_after})")


cdef class Buckets:
    """The compiled part of ``Limiter``."""

    cdef readonly Record _record
    cdef Attachment attachment
    cdef tuple rates
    cdef size_t size

    def __init__(self, Record record not None, rates):
        self._record = record
        self.attachment = record.attachment
        self.rates = tuple([<Rate?>rate for rate in rates[:MOST_RATES]])
        self.size = len(self.rates)

    @cython.final
    @cython.boundscheck(False)
    cdef inline int _prepare(self, Charge* charges, key, cost) except -1:
        cdef double tokens = 1 if cost is ONE else checked_cost(cost)
        cdef uint64_t digest
        cdef size_t i
        if PyUnicode_CheckExact(key):
            digest = hash_text(self._record.host, self._record.digest, key)
        else:
            digest = hash_plain(self._record.host, self._record.digest, plain_key(key))
        for i in range(self.size):
            prepare(&charges[i], <Rate>self.rates[i], digest, tokens)
        return 0

    @cython.final
    cdef inline bint _take(self, Charge* charges) noexcept:
        cdef bint allowed
        if not self.attachment.enabled:
            return True
        allowed = take_all(&self.attachment.host.table, self.attachment.clock, charges, self.size)
        count(self._record, SERVED if allowed else REFUSED)
        return allowed

    @cython.final
    cdef Decision _decide(self, Charge* charges, bint allowed):
        cdef Decision decision = Decision.__new__(Decision)
        cdef uint64_t debt
        cdef size_t i
        decision.allowed = allowed
        decision.remaining = NEVER
        decision.delay = 0 if allowed else longest_delay(charges, self.size)
        for i in range(self.size):
            debt = charges[i].debt if self.attachment.enabled else 0
            decision.remaining = min(decision.remaining, tokens_left(charges[i].shape, debt))
            decision.fill = max(decision.fill, time_to_fill(charges[i].shape, debt))
        return decision

    def allow(self, key="", cost=1):
        """Take ``cost`` tokens from the key's bucket if it has them, and say whether it did."""
        cdef Charge[MOST_RATES] charges
        self._prepare(charges, key, cost)
        return self._take(charges)

    def check(self, key="", cost=1):
        """Like ``allow``, but return a ``Decision``."""
        cdef Charge[MOST_RATES] charges
        self._prepare(charges, key, cost)
        return self._decide(charges, self._take(charges))

    def peek(self, key="", cost=1):
        """The ``Decision`` for this cost as the bucket stands, taking nothing."""
        cdef Charge[MOST_RATES] charges
        self._prepare(charges, key, cost)
        look_all(&self.attachment.host.table, self.attachment.clock, charges, self.size)
        return self._decide(
            charges, not self.attachment.enabled or longest_delay(charges, self.size) == 0)

    def refund(self, key="", cost=1):
        """Put tokens back, up to a full bucket."""
        cdef Charge[MOST_RATES] charges
        cdef size_t i
        self._prepare(charges, key, cost)
        if self.attachment.enabled:
            for i in range(self.size):
                refund(&self.attachment.host.table, self.attachment.clock, &charges[i])

    def reset(self, key=""):
        """Fill the key's bucket."""
        self.refund(key, float("inf"))

    def _reserve(self, key, cost, uint64_t patience):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        cdef size_t i
        reservation.buckets = self
        self._prepare(reservation.charges, key, cost)
        for i in range(self.size):
            reservation.charges[i].patience = min(patience, LONGEST_WAIT)
        reservation.decision = self._decide(reservation.charges, self._take(reservation.charges))
        reservation.delay = longest_delay(reservation.charges, self.size)
        return reservation


@cython.final
cdef class Reservation:
    """Tokens that are taken now, and may be used after ``delay`` nanoseconds."""

    cdef Buckets buckets
    cdef Charge[MOST_RATES] charges
    cdef readonly Decision decision
    cdef readonly uint64_t delay

    def cancel(self):
        cdef Attachment attachment = self.buckets.attachment
        undo_all(&attachment.host.table, attachment.clock, self.charges, self.buckets.size)
