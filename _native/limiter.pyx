"""Rate limits for use outside a request."""

cimport cython
from cpython.unicode cimport PyUnicode_CheckExact, PyUnicode_GET_LENGTH
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from .bucket cimport LONGEST_WAIT, Shape, time_to_fill, tokens_left
from .calling cimport as_own_method
from .charges cimport (
    LOCAL, PAID, SHARE, UNDECIDED, Attempt, Charge, OnOutage, bucket_digest, latest_due,
    longest_delay, prepare, try_one_token,
)
from .clock cimport NEVER, as_seconds, glance_at_clock
from .host cimport Attachment
from .keyhash cimport hash_plain, hash_text, plain_key
from .layout cimport REFUSED, SERVED
from .ledger cimport ASK, DENIED, TAKEN, Ledger
from .question cimport LOOK, REFUND, TAKE, Operation, Question
from .rate cimport MOST_RATES, Rate, checked_cost
from .records cimport Record, count

from .charges import ON_OUTAGE

cdef object ONE = 1


cdef inline object _plain(key):
    return key if PyUnicode_CheckExact(key) else plain_key(key)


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
    """The compiled part of ``Limiter``, which supplies the two methods that wait for Redis."""

    cdef readonly Record _record
    cdef readonly Ledger _ledger
    cdef Attachment attachment
    cdef tuple rates
    cdef size_t size
    cdef const Shape* only_shape  # if it has one rate, which the host alone decides
    cdef OnOutage on_outage, keyless_on_outage

    def __init__(self, Record record not None, Ledger ledger not None, rates, on_outage):
        self._record = record
        self._ledger = ledger
        self.attachment = record.attachment
        self.rates = tuple([<Rate?>rate for rate in rates[:MOST_RATES]])
        self.size = len(self.rates)
        if self.size == 1 and type(ledger) is Ledger:
            self.only_shape = &(<Rate>self.rates[0]).shape
        self.on_outage = ON_OUTAGE.get(on_outage, LOCAL)
        self.keyless_on_outage = ON_OUTAGE.get(on_outage, SHARE)

    @cython.final
    cdef inline uint64_t _hash(self, plain) noexcept:
        return hash_plain(&self.attachment.secret, self._record.seed, plain)

    @cython.final
    @cython.boundscheck(False)
    cdef inline int _fill(self, Charge* charges, plain, uint64_t digest, cost) except -1:
        cdef double tokens = 1 if cost is ONE else checked_cost(cost)
        cdef bint is_keyless = PyUnicode_CheckExact(plain) and PyUnicode_GET_LENGTH(plain) == 0
        cdef OnOutage on_outage = self.keyless_on_outage if is_keyless else self.on_outage
        cdef size_t i
        for i in range(self.size):
            prepare(&charges[i], self._record, <Rate>self.rates[i], digest, tokens, on_outage)
        return 0

    @cython.final
    cdef inline int _prepare(self, Charge* charges, key, cost) except -1:
        key = _plain(key)
        return self._fill(charges, key, self._hash(key), cost)

    @cython.final
    cdef object _allow(self, plain, uint64_t digest, cost):
        cdef Charge[MOST_RATES] charges
        cdef int result
        self._fill(charges, plain, digest, cost)
        result = self._take(charges)
        if result == ASK:
            return self._ask(charges).allowed
        return result == TAKEN

    @cython.final
    cdef inline int _take(self, Charge* charges) except -1:
        cdef int result
        if not self.attachment.enabled:
            return TAKEN
        result = self._ledger.take(charges, self.size)
        if result != ASK:
            count(self._record, SERVED if result == TAKEN else REFUSED)
        return result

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

    @cython.final
    cdef Decision _ask(self, Charge* charges):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        memcpy(reservation.charges, charges, self.size * sizeof(Charge))
        reservation.begin(self, ASK)
        self._redeem(reservation)
        return reservation.decision

    @cython.final
    cdef bint _ask_first(self, Operation operation, Charge* charges) except -1:
        """Whether Redis has carried the operation out."""
        cdef Question question = self._ledger.question(operation, charges, self.size)
        if question is None:
            return False
        self._consult(question)
        return self._ledger.settle(question, charges, self.size) == TAKEN

    def allow(self, key="", cost=1):
        """Take ``cost`` tokens from the key's bucket if it has them, and say whether it did.

            if not sms.allow(phone_number):
                return "Try again later"

        With no key, all callers share one bucket.
        """
        cdef uint64_t now, digest
        cdef Attempt attempt
        if not (self.only_shape != NULL and cost is ONE and PyUnicode_CheckExact(key)
                and self.attachment.enabled):
            plain = _plain(key)
            return self._allow(plain, self._hash(plain), cost)
        # First, so that the processor hashes the key while it waits for the time.
        now = glance_at_clock(self.attachment.clock)
        digest = hash_text(&self.attachment.secret, self._record.seed, key)
        attempt = try_one_token(&self.attachment.host.table, self.only_shape,
                                bucket_digest(self._record, self.only_shape, digest), now)
        if attempt == UNDECIDED:
            return self._allow(key, digest, cost)
        count(self._record, SERVED if attempt == PAID else REFUSED)
        return attempt == PAID

    def check(self, key="", cost=1):
        """Like ``allow``, but return a ``Decision``.

        if not (decision := sms.check(phone_number)):
            return f"Try again in {decision.retry_after} s"
        """
        cdef Charge[MOST_RATES] charges
        cdef int result
        self._prepare(charges, key, cost)
        result = self._take(charges)
        return self._ask(charges) if result == ASK else self._decide(charges, result == TAKEN)

    def peek(self, key="", cost=1):
        """The ``Decision`` for this cost as the bucket stands, taking nothing."""
        cdef Charge[MOST_RATES] charges
        self._prepare(charges, key, cost)
        if not self.attachment.enabled:
            return self._decide(charges, True)
        self._ask_first(LOOK, charges)
        self._ledger.look(charges, self.size)
        return self._decide(charges, longest_delay(charges, self.size) == 0)

    def refund(self, key="", cost=1):
        """Put tokens back, up to a full bucket."""
        cdef Charge[MOST_RATES] charges
        cdef size_t i
        self._prepare(charges, key, cost)
        if self.attachment.enabled and not self._ask_first(REFUND, charges):
            for i in range(self.size):
                charges[i].taken = True
            self._ledger.refund(charges, self.size)

    def reset(self, key=""):
        """Fill the key's bucket."""
        self.refund(key, float("inf"))

    def _reserve(self, key, cost, uint64_t patience):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        cdef size_t i
        self._prepare(reservation.charges, key, cost)
        for i in range(self.size):
            reservation.charges[i].patience = min(patience, LONGEST_WAIT)
        reservation.begin(self, self._take(reservation.charges))
        return reservation


def called_directly(subclass):
    """A decorator for a subclass of ``Buckets``, whose calls would take the slow way round."""
    subclass.allow = as_own_method(subclass, subclass.allow)
    subclass.check = as_own_method(subclass, subclass.check)
    return subclass


@cython.final
cdef class Reservation:
    """Tokens that are taken now, and may be used at the time ``due``, or at once if that is 0.

    If it has a ``question``, there is no ``decision`` until that is asked and settled.
    """

    cdef Buckets buckets
    cdef Charge[MOST_RATES] charges
    cdef readonly Question question
    cdef readonly Decision decision
    cdef readonly uint64_t due
    cdef readonly bint denied

    cdef int begin(self, Buckets buckets, int result) except -1:
        self.buckets = buckets
        if result == ASK:
            self.question = buckets._ledger.question(TAKE, self.charges, buckets.size)
            return 0
        self.denied = result == DENIED
        self.decision = buckets._decide(self.charges, result == TAKEN)
        self.due = latest_due(self.charges, buckets.size)
        return 0

    def settle(self):
        cdef Question question = self.question
        cdef int result
        self.question = None
        result = self.buckets._ledger.settle(question, self.charges, self.buckets.size)
        count(self.buckets._record, SERVED if result == TAKEN else REFUSED)
        self.begin(self.buckets, result)

    def cancel(self):
        if self.question is not None:
            self.buckets._ledger.abandon(self.question)
        self.buckets._ledger.undo(self.charges, self.buckets.size)
