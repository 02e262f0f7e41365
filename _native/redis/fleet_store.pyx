"""The store of a host in a fleet: Redis has the buckets, and host memory has copies of them.

A charge is decided by the first of these that can: its lease (leases.pyx); the local copy
(local_copy.pyx), which may repeat a refusal, or admit under `exact=False`; a script call
(calling_store.pyx); and, if no reply comes in time, the local fallback (fallback.pyx). What is
admitted without Redis becomes a debit (debits.pyx).

A key that is not known to be banned needs no call of its own. Its ban is read by whatever its
other charges send: the request's call, a lease's renewal or a batch.
"""

cimport cython
from libc.stdint cimport uint64_t

from hashlib import sha256

from ..base.clock cimport NEVER, read_clock
from ..ratelimit.bucket cimport BAN, full_price
from ..ratelimit.charges cimport DEBITED, HOST, LEASED, PENDING, Charge, delay_of, lacks_tokens
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport (
    CHARGE, LEASE, NEEDS_REDIS, REFUND, SHORT, TAKE, TAKEN, UNDO, Operation, PendingCall, Store,
)
from ..shm.host cimport Attachment
from ..shm.layout cimport Lease
from ..shm.records cimport Record
from .calling_store cimport CallingStore, debt_in_us
from .debits cimport add_debit, cancel_debit
from .fallback cimport scale_to_share
from .leases cimport find_lease, note_demand, put_back, spend, unspent
from .local_copy cimport copy_can_refuse, precharge
from .script_call cimport ANSWERED, NOT_RUN, Part, ScriptCall

cdef enum:
    AHEAD = 10  # under `exact=False`, a host is at most this fraction of a burst ahead of Redis


cdef class FleetStore(CallingStore):
    """Decides what to send to Redis, and leaves the network to three callables, which never block.

    ``start(store)`` is called on first use in each process. ``send(store, script_call)`` passes the
    reply to `answer`, or calls `fail`. Without ``send``, the store stays in the local fallback.
    ``on_debit(store)`` says that there are debits to send. ``prefix`` starts every Redis key, and
    gives the secret with which all hosts hash clients' keys.
    """

    cdef uint64_t timeout

    def __init__(self, Attachment attachment not None, uint64_t timeout, bytes prefix not None,
                 start=None, send=None, on_debit=None):
        CallingStore.__init__(self, attachment, start, send, on_debit)
        self.timeout = timeout
        attachment.join_fleet(prefix, sha256(prefix).digest())

    cdef int take(self, Charge* charges, size_t count) except -1:
        cdef int result = TAKEN
        cdef bint has_debited = False, has_ban = False
        cdef Charge* charge
        cdef Lease* lease
        cdef size_t i
        if count == 0:
            return TAKEN
        if self.uses_fallback():
            return self.take_in_outage(charges, count)
        scale_to_share(charges, count, 1)
        Store.look(self, charges, count)
        for i in range(count):
            charge = &charges[i]
            charge.source = HOST
            lease = find_lease(self.host.memory, charge)
            if (charge.price == 0 or charge.price == NEVER or lease != NULL and spend(lease, charge)
                    or lacks_tokens(charge) and copy_can_refuse(self.attachment, charge)):
                if lacks_tokens(charge) and not charge.shadow:
                    result = SHORT
            elif charge.shape.kind == BAN and not lacks_tokens(charge):
                has_ban = True
            elif result != SHORT and not charge.exact and self.run_ahead(charge):
                has_debited = True
            else:
                charge.source = PENDING
                result = result and NEEDS_REDIS
        for i in range(count if has_ban else 0):
            if charges[i].shape.kind == BAN and not lacks_tokens(&charges[i]):
                if result == NEEDS_REDIS:
                    charges[i].source = PENDING
                elif has_debited:  # one tick is too little to ban
                    add_debit(self.attachment, &charges[i], 1, 0, 1)
        if has_debited:
            self.announce_debits()
        return NEEDS_REDIS if result == NEEDS_REDIS else self.conclude(result, charges, count)

    @cython.final
    cdef bint run_ahead(self, Charge* charge) except -1:
        """Take a charge without asking Redis, if its bucket is over half full."""
        cdef uint64_t capacity = charge.shape.capacity
        # A job's first call of a limit asks. To jobs on new hosts, every bucket would look full.
        if not (self.serves_requests or self.has_had_reply[(<Record>charge.record).index]):
            return False
        if (charge.shape.burst < AHEAD or 2 * charge.debt >= capacity
                or not add_debit(self.attachment, charge, charge.price, 0, capacity // AHEAD)):
            return False
        Store.take(self, charge, 1)
        if not charge.taken:  # a reply has just drained it
            cancel_debit(self.attachment, charge, charge.price)
            return False
        charge.source = DEBITED
        return True

    cdef int overdraw(self, Charge* charges, size_t count) except -1:
        cdef int result = TAKEN
        cdef Charge* charge
        cdef size_t i
        if self.uses_fallback():
            return self.overdraw_locally(charges, count)
        Store.look(self, charges, count)
        for i in range(count):
            charge = &charges[i]
            if charge.price and not charge.exact and self.run_ahead(charge):
                self.announce_debits()
            elif charge.price:
                Store.overdraw(self, charge, 1)  # for a reply that is late
                charge.source, result = PENDING, NEEDS_REDIS
        return result

    @cython.final
    cdef int take_in_outage(self, Charge* charges, size_t count) except -1:
        cdef size_t i
        for i in range(count):
            charges[i].source = PENDING
        cdef int result = self.take_locally(charges, count)
        if result != TAKEN:
            Store.undo(self, charges, count)
            return result
        for i in range(count):
            if charges[i].taken:
                self.owe(&charges[i])
        self.announce_debits()
        return TAKEN

    @cython.final
    cdef int conclude(self, int result, Charge* charges, size_t count) except -1:
        """Count the demand, renew the leases that need it, and keep all or nothing."""
        cdef Charge* charge
        cdef uint64_t wanted
        cdef size_t i
        for i in range(count):
            charge = &charges[i]
            if charge.source == PENDING:
                charge.source = HOST  # something else refused it first
            elif charge.source != DEBITED and (result == TAKEN or lacks_tokens(charge)):
                wanted = note_demand(self.host.memory, charge, charge.taken, self.timeout)
                if wanted:
                    self.renew(charge, count - i, wanted)
            self.count_unspent(charge)
        if result != TAKEN:
            self.undo(charges, count)
        return result

    @cython.final
    cdef int renew(self, const Charge* charges, size_t count, uint64_t wanted) except -1:
        """Renew the first charge's lease. If one of the others is its ban, read that too."""
        cdef Charge[2] sent
        cdef size_t i, size = 1
        sent[0] = charges[0]
        sent[0].source, sent[0].extra = PENDING, wanted
        for i in range(count):
            if charges[i].shape.kind == BAN and charges[i].record == sent[0].record and size == 1:
                sent[1], size = charges[i], 2
                sent[1].source, sent[1].extra = PENDING, 0
        return self.send_and_forget(LEASE, sent, size)

    @cython.final
    cdef void count_unspent(self, Charge* charge) noexcept:
        """Take the lease's unspent tokens off the debt: Redis counts them as spent."""
        cdef Lease* lease = find_lease(self.host.memory, charge)
        if lease != NULL and charge.debt <= charge.shape.capacity:
            charge.debt -= min(charge.debt, unspent(lease, charge.at) * charge.shape.token)

    cdef PendingCall script_call(self, Operation operation, Charge* charges, size_t count):
        cdef size_t i
        if operation == CHARGE:
            return self.new_counted_call(operation, charges, count)
        if operation != TAKE and self.uses_fallback():
            for i in range(count if operation == REFUND else 0):  # as `take_locally` leaves them
                if charges[i].shape.burst:
                    scale_to_share(&charges[i], 1, self.hosts)
                    charges[i].source = DEBITED
            return None
        for i in range(count):
            if operation != TAKE:
                charges[i].extra = 0
                charges[i].source = PENDING if charges[i].shape.burst else HOST
            elif charges[i].source == PENDING:
                charges[i].extra = charges[i].max_delay // 1000
                charges[i].max_delay = charges[i].extra * 1000
                precharge(self.attachment, &charges[i])
        return self.new_counted_call(operation, charges, count)

    cdef int settle(self, PendingCall call, Charge* charges, size_t count) except -1:
        """Each key has Redis's answer if that has come, and otherwise the local fallback's.

        Nothing here lets another thread run until the call knows what to do with a late reply.
        """
        cdef ScriptCall script_call = <ScriptCall?>call
        cdef int result = TAKEN
        cdef size_t i, unanswered = 0
        script_call.abandoned = True
        for i in range(script_call.size):
            if script_call.parts[i].fate == ANSWERED:
                charges[script_call.parts[i].position] = script_call.parts[i].charge
            else:
                unanswered += 1
        if script_call.operation == CHARGE and unanswered:
            self.announce_debits()
        if script_call.operation != TAKE:
            return SHORT if unanswered else TAKEN
        for i in range(count):
            if charges[i].source != PENDING and lacks_tokens(&charges[i]) and not charges[i].shadow:
                result = SHORT
        if unanswered and result == TAKEN:
            result = self.fall_back(script_call, charges, count)
        return self.conclude(result, charges, count)

    @cython.final
    cdef int fall_back(self, ScriptCall script_call, Charge* charges, size_t count) except -1:
        """Decide the charges that have no answer, and see that each debit lands at most once."""
        cdef int result = self.take_locally(charges, count)
        cdef Charge* charge
        cdef Part* part
        cdef size_t i
        for i in range(script_call.size):
            part = &script_call.parts[i]
            charge = &charges[part.position]
            if part.fate == ANSWERED or not charge.taken:
                continue
            if result != TAKEN:
                Store.undo(self, charge, 1)
            elif part.fate == NOT_RUN:
                self.owe(charge)
            else:
                part.is_spent = True
        self.announce_debits()
        return result

    cdef int look(self, Charge* charges, size_t count) except -1:
        cdef Charge* charge
        cdef size_t i
        if self.uses_fallback():
            scale_to_share(charges, count, self.hosts)
            return Store.look(self, charges, count)
        Store.look(self, charges, count)
        for i in range(count):
            charge = &charges[i]
            self.count_unspent(charge)
            if charge.drain.interval == 0:
                charge.delay = delay_of(charge, charge.debt, charge.price)
        return 0

    @cython.final
    cdef int give_back(self, Operation operation, Charge* charges, size_t count) except -1:
        cdef uint64_t now = read_clock(self.attachment.clock)
        cdef bint owed = False
        cdef Charge* charge
        cdef size_t i
        for i in range(count):
            charge = &charges[i]
            if charge.source == PENDING:
                charge.source = HOST
            elif charge.taken and charge.source == LEASED:
                charge.at = now
                # Undone tokens whose batch is gone expire with it.
                charge.taken = not put_back(self.host.memory, charge) and operation == REFUND
            elif charge.taken and charge.source == DEBITED and cancel_debit(
                    self.attachment, charge, full_price(&(<Rate>charge.rate).shape, charge.cost)):
                charge.source = HOST
            if charge.taken and charge.source != HOST:
                charge.extra = debt_in_us(charge, now)
                charge.source = PENDING
                owed = True
        return self.send_and_forget(operation, charges, count) if owed else 0

    cdef int undo(self, Charge* charges, size_t count) except -1:
        self.give_back(UNDO, charges, count)
        return Store.undo(self, charges, count)

    cdef int refund(self, Charge* charges, size_t count) except -1:
        self.give_back(REFUND, charges, count)
        return Store.refund(self, charges, count)
