"""One call of a limiter, as a state machine. Its caller does any waiting, blocking or not."""

cimport cython
from libc.math cimport INFINITY

from ..shm.entry cimport LONGEST_WAIT
from ..shm.layout cimport REFUSED, SERVED, WAS_NO_REQUEST
from ..shm.records cimport count, count_request
from .bans cimport forget_strikes, note_strike, prepare_ban
from .bucket cimport full_price
from .calendars cimport allow_delay, can_try_again, enter_window, next_try
from .charges cimport LOCAL, REDIS, SHARE, latest_due, longest_delay, prepare
from .decision cimport decide
from .rate cimport Rate
from .store cimport CHARGE, DENIED, LOOK, NEEDS_REDIS, REFUND, SHORT, TAKE, TAKEN

from .charges import ON_OUTAGE

OPERATIONS = {"take": TAKE, "peek": LOOK, "refund": REFUND, "charge": CHARGE}


@cython.final
cdef class Terms:
    """A limiter's rates and other settings. Immutable, so a call is safe from a live change."""

    def __init__(self, rates, on_outage, exact, ban=0, ban_after=1):
        self.rates = tuple([<Rate?>rate for rate in rates[:RATES_PER_LIMIT]])
        self.size = len(self.rates)
        if self.size == 1 and (<Rate>self.rates[0]).calendar is None:
            self.only_shape = &(<Rate>self.rates[0]).shape
        self.on_outage = ON_OUTAGE.get(on_outage, LOCAL)
        self.keyless_on_outage = ON_OUTAGE.get(on_outage, SHARE)
        self.exact = exact
        self.ban = Ban(ban if self.size else 0, ban_after)

    @cython.boundscheck(False)
    cdef int fill(
        self, Charge* charges, Record record, uint64_t key, double cost, bint is_keyless
    ) except -1:
        cdef OnOutage on_outage = self.keyless_on_outage if is_keyless else self.on_outage
        cdef size_t i
        for i in range(self.size):
            prepare(&charges[i], record, <Rate>self.rates[i], key, cost, on_outage, self.exact)
            if (<Rate>self.rates[i]).calendar is not None:
                enter_window(&charges[i])
        return 0


@cython.final
cdef class Reservation:
    """An operation on one key. Tokens that it takes may be used at the time ``due``, or at once.

    If it has a ``script_call``, there is no ``decision`` until that is sent and settled. If it
    ``tries_again``, it has taken nothing: call `take` at the time ``due``.
    """

    cdef int begin(self, Operation operation, uint64_t key, uint64_t wait) except -1:
        """Start on the charges, which the caller has filled in."""
        cdef bint resets = operation == REFUND and self.terms.size and (
            self.charges[0].cost == INFINITY)
        cdef Charge* charge
        cdef size_t i
        self.operation, self.size, self.wait = operation, self.terms.size, min(wait, LONGEST_WAIT)
        if not self.store.attachment.enabled:
            self.decision = decide(self.charges, self.size, True, False)
            return 0
        if self.is_for_rule:
            count_request(self.store.attachment.host, WAS_NO_REQUEST)
        if self.terms.ban.length and (operation == TAKE or operation == LOOK or resets):
            prepare_ban(&self.charges[self.size], self.record, key)
            if resets:
                self.charges[self.size].cost = INFINITY
                forget_strikes(&self.charges[self.size])
            self.size += 1
        if operation == TAKE:
            self.take()
            return 0
        for i in range(0 if operation == LOOK else self.size):
            charge = &self.charges[i]
            if operation == CHARGE:  # only a reset is infinite
                charge.cost = min(charge.cost, 1e300)
            charge.price = full_price(charge.shape, charge.cost) if charge.shape.burst else 0
        if operation == CHARGE:
            return self.carry_on(self.store.overdraw(self.charges, self.size))
        return self.carry_on(NEEDS_REDIS)

    cpdef take(self):
        cdef size_t i
        for i in range(self.size):
            allow_delay(&self.charges[i], self.wait)
            if self.tries_again and self.charges[i].window:
                enter_window(&self.charges[i])
        self.tries_again, self.due = False, 0
        self.carry_on(self.store.take(self.charges, self.size))

    cdef int carry_on(self, int result) except -1:
        if result == NEEDS_REDIS:
            self.script_call = self.store.script_call(self.operation, self.charges, self.size)
        return self.conclude(result) if self.script_call is None else 0

    cdef int conclude(self, int result) except -1:
        """Finish the operation. Unless it is a TAKE, TAKEN means that Redis has done it all."""
        cdef bint allowed = True
        cdef size_t i
        if self.operation == TAKE:
            return self.conclude_take(result)
        if self.operation == REFUND:
            for i in range(0 if result == TAKEN else self.size):
                self.charges[i].taken = self.charges[i].source != REDIS  # a cluster may have some
            return 0 if result == TAKEN else self.store.refund(self.charges, self.size)
        for i in range(self.size if self.operation == CHARGE else 0):
            self.charges[i].price = 0  # it is paid, and a host's share would grow to hold it
        self.store.look(self.charges, self.size)
        if self.operation == LOOK:
            allowed = longest_delay(self.charges, self.size) == 0
        elif not self.is_for_rule:
            count(self.record, SERVED)
        self.decision = decide(self.charges, self.size, allowed, True)
        return 0

    cdef int conclude_take(self, int result) except -1:
        cdef uint64_t delay = longest_delay(self.charges, self.size)
        cdef size_t i
        self.tries_again = result == SHORT and delay
        for i in range(self.size):
            self.tries_again &= can_try_again(&self.charges[i], self.wait)
        if self.tries_again:
            self.wait -= delay
            self.due = next_try(self.charges, self.size)
            return 0
        if not self.is_for_rule:  # a rule counts requests
            count(self.record, SERVED if result == TAKEN else REFUSED)
        if result == SHORT and self.terms.ban.length:
            self.is_banned = note_strike(
                self.store, self.terms.ban, self.charges, self.size, False)
        self.denied = result == DENIED
        self.decision = decide(self.charges, self.size, result == TAKEN, True)
        self.due = latest_due(self.charges, self.size)
        return 0

    cpdef wait_for_redis(self):
        """Block for the reply to the ``script_call``, if there is one, and settle it."""
        if self.script_call is None:
            return
        try:
            self.store.call(self.script_call)
        except BaseException:
            self.cancel()
            raise
        self.settle()

    cpdef settle(self):
        cdef PendingCall script_call = self.script_call
        self.script_call = None
        self.conclude(self.store.settle(script_call, self.charges, self.size))

    def cancel(self):
        """Give back what a TAKE has taken. Any other operation goes ahead."""
        if self.operation == TAKE:
            if self.script_call is not None:
                self.store.abandon(self.script_call)
            self.store.undo(self.charges, self.size)
