"""The compiled part of limiters: rate limits for use outside a request."""

cimport cython
from cpython.unicode cimport PyUnicode_CheckExact, PyUnicode_GET_LENGTH
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ..base.clock cimport NEVER, as_seconds, read_clock
from ..base.keyhash cimport hash_normalized, hash_text, normalize_key
from ..base.vectorcall cimport as_own_method
from ..shm.entry cimport LONGEST_WAIT
from ..shm.host cimport Attachment, refresh
from ..shm.layout cimport REFUSED, SERVED
from ..shm.records cimport Record, count
from .bucket cimport Shape, tokens_left
from .charges cimport (
    LOCAL, PAID, REDIS, SHARE, UNDECIDED, Attempt, Charge, OnOutage, bucket_digest, latest_due,
    limit_digest, longest_delay, prepare, try_one_token, until_full,
)
from .rate cimport RATES_PER_LIMIT, Rate, checked_cost
from .store cimport DENIED, LOOK, NEEDS_REDIS, REFUND, TAKE, TAKEN, Operation, PendingCall, Store

from .charges import ON_OUTAGE

cdef object ONE = 1


cdef inline object _normalize(key):
    return key if PyUnicode_CheckExact(key) else normalize_key(key)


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


@cython.final
cdef class PublishedTable:
    """The live config's settings for a limiter name, or None. Limiters of that name share it."""

    cdef public object table


@cython.final
cdef class Quota:
    """A limiter's rates. Immutable, so a call in progress is safe from a live change."""

    cdef tuple rates
    cdef size_t size
    cdef const Shape* only_shape  # set if there is one rate and no Redis: the fast path
    cdef OnOutage on_outage, keyless_on_outage
    cdef bint exact


cdef class Buckets:
    """The compiled base class of ``Limiter``, which supplies ``settings_for``.

    ``settings_for(table)`` returns the rates, ``on_outage`` and ``exact`` under a published table.
    """

    cdef readonly Record _record
    cdef readonly Store _store
    cdef Attachment attachment
    cdef Quota quota
    cdef PublishedTable published
    cdef object applied_table  # the table that the quota was made from
    cdef object settings_for

    def __init__(self, Record record not None, Store store not None, rates, on_outage, exact,
                 PublishedTable published not None, settings_for):
        self._record = record
        self._store = store
        self.attachment = record.attachment
        self.published = published
        self.settings_for = settings_for
        self.quota = self._new_quota(rates, on_outage, exact)

    @cython.final
    cdef Quota _new_quota(self, rates, on_outage, exact):
        cdef Quota quota = Quota.__new__(Quota)
        quota.rates = tuple([<Rate?>rate for rate in rates[:RATES_PER_LIMIT]])
        quota.size = len(quota.rates)
        if quota.size == 1 and type(self._store) is Store:
            quota.only_shape = &(<Rate>quota.rates[0]).shape
        quota.on_outage = ON_OUTAGE.get(on_outage, LOCAL)
        quota.keyless_on_outage = ON_OUTAGE.get(on_outage, SHARE)
        quota.exact = exact
        return quota

    @cython.final
    cdef inline int _refresh(self) except -1:
        """Apply the latest published settings. Every call starts with this."""
        if self.attachment.enabled:
            refresh(self.attachment)
            if self.attachment.first_sync is not None:
                self.attachment.first_sync.wait()
        return 0 if self.applied_table is self.published.table else self._apply_published()

    @cython.final
    cdef int _apply_published(self) except -1:
        table = self.published.table
        rates, on_outage, exact = self.settings_for(table)
        self.quota, self.applied_table = self._new_quota(rates, on_outage, exact), table
        return 0

    @cython.final
    cdef inline uint64_t _hash(self, normal) noexcept:
        return hash_normalized(&self.attachment.secret, self._record.seed, normal)

    @cython.final
    @cython.boundscheck(False)
    cdef inline int _fill(
        self, Quota quota, Charge* charges, normal, uint64_t digest, cost
    ) except -1:
        cdef double tokens = 1 if cost is ONE else checked_cost(cost)
        cdef bint is_keyless = PyUnicode_CheckExact(normal) and PyUnicode_GET_LENGTH(normal) == 0
        cdef OnOutage on_outage = quota.keyless_on_outage if is_keyless else quota.on_outage
        cdef size_t i
        for i in range(quota.size):
            prepare(&charges[i], self._record, <Rate>quota.rates[i], digest, tokens, on_outage,
                    quota.exact)
        return 0

    @cython.final
    cdef inline Quota _prepare(self, Charge* charges, key, cost):
        """Fill in the charges. They borrow their rates from the result, so the caller holds it."""
        self._refresh()
        cdef Quota quota = self.quota
        key = _normalize(key)
        self._fill(quota, charges, key, self._hash(key), cost)
        return quota

    @cython.final
    cdef object _allow(self, normal, uint64_t digest, cost):
        cdef Charge[RATES_PER_LIMIT] charges
        cdef Quota quota = self.quota
        cdef int result
        self._fill(quota, charges, normal, digest, cost)
        result = self._take(charges, quota.size)
        if result == NEEDS_REDIS:
            return self._decide_in_redis(quota, charges).allowed
        return result == TAKEN

    @cython.final
    cdef inline int _take(self, Charge* charges, size_t size) except -1:
        cdef int result
        if not self.attachment.enabled:
            return TAKEN
        result = self._store.take(charges, size)
        if result != NEEDS_REDIS:
            count(self._record, SERVED if result == TAKEN else REFUSED)
        return result

    @cython.final
    cdef Decision _decide(self, Charge* charges, size_t size, bint allowed):
        cdef Decision decision = Decision.__new__(Decision)
        cdef uint64_t debt
        cdef size_t i
        decision.allowed = allowed
        decision.remaining = NEVER
        decision.delay = 0 if allowed else longest_delay(charges, size)
        for i in range(size):
            debt = charges[i].debt if self.attachment.enabled else 0
            decision.remaining = min(decision.remaining, tokens_left(charges[i].shape, debt))
            if debt:
                decision.fill = max(decision.fill, until_full(&charges[i]))
        return decision

    @cython.final
    cdef Decision _decide_in_redis(self, Quota quota, Charge* charges):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        memcpy(reservation.charges, charges, quota.size * sizeof(Charge))
        reservation.buckets, reservation.quota = self, quota
        reservation.begin(NEEDS_REDIS)
        reservation.wait_for_redis()
        return reservation.decision

    @cython.final
    cdef bint _try_in_redis(self, Operation operation, Charge* charges, size_t size) except -1:
        """Run an operation in Redis and wait. False if there is no Redis, or no reply."""
        cdef PendingCall script_call = self._store.script_call(operation, charges, size)
        if script_call is None:
            return False
        self._store.call(script_call)
        return self._store.settle(script_call, charges, size) == TAKEN

    def allow(self, key="", cost=1):
        """Take ``cost`` tokens from the key's bucket if it has them, and say whether it did.

            if not sms.allow(phone_number):
                return "Try again later"

        With no key, all callers share one bucket.
        """
        cdef uint64_t now, digest
        cdef Attempt attempt
        self._refresh()
        cdef const Shape* shape = self.quota.only_shape  # no Python runs while it is in use
        if not (shape != NULL and cost is ONE and PyUnicode_CheckExact(key)
                and self.attachment.enabled):
            normal = _normalize(key)
            return self._allow(normal, self._hash(normal), cost)
        # First, so that the processor hashes the key while it waits for the time.
        now = read_clock(self.attachment.clock)
        digest = hash_text(&self.attachment.secret, self._record.seed, key)
        attempt = try_one_token(&self.attachment.host.table, limit_digest(self._record, shape),
                                shape, bucket_digest(self._record, shape, digest), now)
        if attempt == UNDECIDED:
            return self._allow(key, digest, cost)
        count(self._record, SERVED if attempt == PAID else REFUSED)
        return attempt == PAID

    def check(self, key="", cost=1):
        """Like ``allow``, but return a ``Decision``.

        if not (decision := sms.check(phone_number)):
            return f"Try again in {decision.retry_after} s"
        """
        cdef Charge[RATES_PER_LIMIT] charges
        cdef Quota quota = self._prepare(charges, key, cost)
        cdef int result = self._take(charges, quota.size)
        if result == NEEDS_REDIS:
            return self._decide_in_redis(quota, charges)
        return self._decide(charges, quota.size, result == TAKEN)

    def peek(self, key="", cost=1):
        """Return the ``Decision`` that ``check`` would give, without taking any tokens."""
        cdef Charge[RATES_PER_LIMIT] charges
        cdef Quota quota = self._prepare(charges, key, cost)
        if not self.attachment.enabled:
            return self._decide(charges, quota.size, True)
        self._try_in_redis(LOOK, charges, quota.size)
        self._store.look(charges, quota.size)
        return self._decide(charges, quota.size, longest_delay(charges, quota.size) == 0)

    def refund(self, key="", cost=1):
        """Put tokens back, up to a full bucket."""
        cdef Charge[RATES_PER_LIMIT] charges
        cdef size_t i
        cdef Quota quota = self._prepare(charges, key, cost)
        if self.attachment.enabled and not self._try_in_redis(REFUND, charges, quota.size):
            for i in range(quota.size):
                charges[i].taken = charges[i].source != REDIS  # on a cluster, some may have it
            self._store.refund(charges, quota.size)

    def reset(self, key=""):
        """Fill the key's bucket."""
        self.refund(key, float("inf"))

    def _reserve(self, key, cost, uint64_t max_delay):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        cdef size_t i
        cdef Quota quota = self._prepare(reservation.charges, key, cost)
        for i in range(quota.size):
            reservation.charges[i].max_delay = min(max_delay, LONGEST_WAIT)
        reservation.buckets, reservation.quota = self, quota
        reservation.begin(self._take(reservation.charges, quota.size))
        return reservation


def called_directly(subclass):
    """Decorate a ``Buckets`` subclass, so that CPython's fast method calls work on it too."""
    subclass.allow = as_own_method(subclass, subclass.allow)
    subclass.check = as_own_method(subclass, subclass.check)
    return subclass


@cython.final
cdef class Reservation:
    """Tokens that are taken now, and may be used at the time ``due``, or at once if that is 0.

    If it has a ``script_call``, there is no ``decision`` until that is sent and settled.
    """

    cdef Buckets buckets
    cdef Quota quota
    cdef Charge[RATES_PER_LIMIT] charges
    cdef readonly PendingCall script_call
    cdef readonly Decision decision
    cdef readonly uint64_t due
    cdef readonly bint denied

    cdef int begin(self, int result) except -1:
        if result == NEEDS_REDIS:
            self.script_call = self.buckets._store.script_call(TAKE, self.charges, self.quota.size)
            return 0
        self.denied = result == DENIED
        self.decision = self.buckets._decide(self.charges, self.quota.size, result == TAKEN)
        self.due = latest_due(self.charges, self.quota.size)
        return 0

    cpdef wait_for_redis(self):
        """Block for the reply to the ``script_call``, if there is one, and settle it."""
        if self.script_call is None:
            return
        try:
            self.buckets._store.call(self.script_call)
        except BaseException:
            self.cancel()
            raise
        self.settle()

    cpdef settle(self):
        cdef PendingCall script_call = self.script_call
        cdef int result
        self.script_call = None
        result = self.buckets._store.settle(script_call, self.charges, self.quota.size)
        count(self.buckets._record, SERVED if result == TAKEN else REFUSED)
        self.begin(result)

    def cancel(self):
        if self.script_call is not None:
            self.buckets._store.abandon(self.script_call)
        self.buckets._store.undo(self.charges, self.quota.size)
