"""The compiled part of limiters: rate limits for use outside a request."""

cimport cython
from cpython.unicode cimport PyUnicode_CheckExact, PyUnicode_GET_LENGTH
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ..base.clock cimport read_clock
from ..base.keyhash cimport hash_normalized, hash_text, normalize_key
from ..base.vectorcall cimport as_own_method
from ..shm.host cimport Attachment, refresh
from ..shm.layout cimport REFUSED, SERVED
from ..shm.records cimport Record, count
from .bucket cimport Shape
from ..shm.table cimport fetch_sets
from .charges cimport PAID, UNDECIDED, Attempt, Charge, bucket_digest, limit_digest, try_one_token
from .decision cimport decide
from .rate cimport RATES_PER_LIMIT, checked_cost
from .reservation cimport Reservation, Terms
from .store cimport NEEDS_REDIS, TAKE, TAKEN, Operation, Store

cdef object ONE = 1
cdef object NO_RATE = ...  # None is a rate: unlimited


cdef inline bint _is_empty(key) noexcept:
    return PyUnicode_CheckExact(key) and PyUnicode_GET_LENGTH(key) == 0


@cython.final
cdef class PublishedTable:
    """The live config's settings for a limiter name, or None. Limiters of that name share it."""

    cdef public object table


cdef class Buckets:
    """The compiled base class of ``Limiter``.

    ``terms_for(table)`` returns the `Terms` under a published table. The buckets of a rule have
    ``locate(key, rate)`` instead, which returns the `Terms` and the hash of one key.
    """

    cdef readonly Record _record
    cdef readonly Store _store
    cdef Attachment attachment
    cdef Terms terms
    cdef bint is_simple  # it is no rule's, and has no Redis: the fast path
    cdef PublishedTable published
    cdef object applied_table  # the table that the terms were made from
    cdef object terms_for, locate

    def __init__(self, Record record not None, Store store not None, Terms terms not None,
                 PublishedTable published not None, terms_for, locate):
        self._record = record
        self._store = store
        self.attachment = record.attachment
        self.terms = terms
        self.is_simple = locate is None and type(store) is Store
        self.published = published
        self.terms_for = terms_for
        self.locate = locate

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
        self.terms, self.applied_table = <Terms?>self.terms_for(table), table
        return 0

    @cython.final
    cdef inline uint64_t _hash(self, normal) noexcept:
        return hash_normalized(&self.attachment.secret, self._record.seed, normal)

    @cython.final
    cdef inline Reservation _new_reservation(self, Terms terms):
        cdef Reservation reservation = Reservation.__new__(Reservation)
        reservation.store, reservation.record = self._store, self._record
        reservation.terms, reservation.is_for_rule = terms, self.locate is not None
        return reservation

    @cython.final
    cdef Reservation _begin(self, Operation operation, key, cost, rate, uint64_t wait):
        cdef Reservation reservation
        cdef bint is_keyless = False
        cdef uint64_t digest
        cdef Terms terms = self.terms
        if self.locate is not None:
            found, digest = self.locate(key, rate)
            terms = <Terms?>found
        elif rate is not NO_RATE:
            raise TypeError("only the buckets of a rule take a rate; a limiter has its own")
        else:
            key = normalize_key(key)
            digest, is_keyless = self._hash(key), _is_empty(key)
        reservation = self._new_reservation(terms)
        terms.fill(reservation.charges, self._record, digest, checked_cost(cost), is_keyless)
        reservation.begin(operation, digest, wait)
        return reservation

    @cython.final
    cdef inline object _check(self, key, cost, rate, bint wants_decision):
        """Take the tokens. A call that needs no waiting is decided here, with no `Reservation`."""
        cdef Charge[RATES_PER_LIMIT] charges
        cdef Terms terms = self.terms
        cdef Reservation reservation
        cdef int result
        if self.locate is None and rate is NO_RATE and self.attachment.enabled:
            key = key if PyUnicode_CheckExact(key) else normalize_key(key)
            terms.fill(charges, self._record, self._hash(key),
                       1 if cost is ONE else checked_cost(cost), _is_empty(key))
            result = self._store.take(charges, terms.size)
            if result != NEEDS_REDIS:
                count(self._record, SERVED if result == TAKEN else REFUSED)
                if wants_decision:
                    return decide(charges, terms.size, result == TAKEN, True)
                return result == TAKEN
            reservation = self._new_reservation(terms)
            memcpy(reservation.charges, charges, terms.size * sizeof(Charge))
            reservation.operation, reservation.size = TAKE, terms.size
            reservation.carry_on(result)
        else:
            reservation = self._begin(TAKE, key, cost, rate, 0)
        reservation.wait_for_redis()
        return reservation.decision if wants_decision else reservation.decision.allowed

    def allow(self, key="", cost=1, *, rate=...):
        """Take ``cost`` tokens from the key's bucket if it has them, and say whether it did.

            if not sms.allow(phone_number):
                return "Try again later"

        With no key, all callers share one bucket.
        """
        cdef uint64_t now, digest
        cdef Attempt attempt
        self._refresh()
        cdef const Shape* shape = self.terms.only_shape  # no Python runs while it is in use
        if not (shape != NULL and cost is ONE and PyUnicode_CheckExact(key) and self.is_simple
                and rate is NO_RATE and self.attachment.enabled):
            return self._check(key, cost, rate, False)
        digest = bucket_digest(
            self._record, shape, hash_text(&self.attachment.secret, self._record.seed, key))
        fetch_sets(&self.attachment.host.table, digest)  # they load while the clock is read
        now = read_clock(self.attachment.clock)
        attempt = try_one_token(&self.attachment.host.table, limit_digest(self._record, shape),
                                shape, digest, now)
        if attempt == UNDECIDED:
            return self._check(key, cost, rate, False)
        count(self._record, SERVED if attempt == PAID else REFUSED)
        return attempt == PAID

    def check(self, key="", cost=1, *, rate=...):
        """Like ``allow``, but return a ``Decision``.

        if not (decision := sms.check(phone_number)):
            return f"Try again in {decision.retry_after} s"
        """
        self._refresh()
        return self._check(key, cost, rate, True)

    def _start(self, Operation operation, key, cost, rate, uint64_t wait):
        """Begin one of `OPERATIONS`, without blocking."""
        self._refresh()
        return self._begin(operation, key, cost, rate, wait)


def called_directly(subclass):
    """Decorate a ``Buckets`` subclass, so that CPython's fast method calls work on it too."""
    subclass.allow = as_own_method(subclass, subclass.allow)
    subclass.check = as_own_method(subclass, subclass.check)
    return subclass
