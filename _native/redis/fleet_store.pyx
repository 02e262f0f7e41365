"""The store of a host in a fleet: Redis has the buckets, and host memory has copies of them.

A charge is decided by the first of these that can: its lease (leases.pyx); the local copy
(local_copy.pyx), which may repeat a refusal, or admit under `exact=False`; a script call
(script_call.pyx); and, if no reply comes in time, the local fallback (fallback.pyx). What is
admitted without Redis becomes a debit (debits.pyx).

A key that is not known to be banned needs no call of its own. Its ban is read by whatever its
other charges send: the request's call, a lease's renewal or a batch.
"""

cimport cython
from libc.stdint cimport uint64_t

from hashlib import sha256

from ..base.atomics cimport add, load
from ..base.clock cimport NEVER, read_clock
from ..ratelimit.bucket cimport BAN, CALENDAR, price_of
from ..ratelimit.charges cimport (
    DEBITED, HOST, LEASED, PENDING, Charge, debt_since, delay_of, lacks_tokens,
)
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport (
    CHARGE, LEASE, NEEDS_REDIS, REFUND, SHORT, TAKE, TAKEN, UNDO, Operation, PendingCall, Store,
)
from ..shm.host cimport Attachment
from ..shm.layout cimport RECORDS, Lease
from ..shm.records cimport Record
from .debits cimport add_debit, cancel_debit, claim_debit, end_claim
from .fallback cimport FallbackStore, scale_to_share
from .leases cimport find_lease, install, note_demand, put_back, spend, unspent
from .local_copy cimport cache_refusal, copy_can_refuse, precharge, update_copy
from .script_call cimport (
    ANSWERED, AWAITED, NOT_RUN, UNKNOWN, Fate, Part, ScriptCall, empty_script_call,
)

cdef enum:
    AHEAD = 10  # under `exact=False`, a host is at most this fraction of a burst ahead of Redis


cdef class FleetStore(FallbackStore):
    """Decides what to send to Redis, and leaves the network to three callables, which never block.

    ``start(store)`` is called on first use in each process. ``send(store, script_call)`` passes the
    reply to `answer`, or calls `fail`. Without ``send``, the store stays in the local fallback.
    ``on_debit(store)`` says that there are debits to send. ``prefix`` starts every Redis key, and
    gives the secret with which all hosts hash clients' keys.
    """

    cdef uint64_t timeout
    cdef char[RECORDS] has_had_reply  # in this process, for each rule or limiter

    def __init__(self, Attachment attachment not None, uint64_t timeout, bytes prefix not None,
                 start=None, send=None, on_debit=None):
        FallbackStore.__init__(self, attachment, start, send, on_debit)
        self.timeout = timeout
        attachment.join_fleet(prefix, sha256(prefix).digest())

    def answer(self, ScriptCall script_call not None, size_t first, size_t count,
               bytes reply not None):
        """Apply Redis's reply for some of a call's keys. False if the reply is malformed."""
        cdef Charge* charge
        cdef Part* part
        cdef size_t i
        _check_awaited(script_call, first, count)
        if not script_call.read(reply, first, count, read_clock(self.attachment.clock)):
            return False
        for i in range(first, first + count):
            part, charge = &script_call.parts[i], &script_call.parts[i].charge
            self.has_had_reply[(<Record>charge.record).index] = True
            self.end_part(script_call, part, ANSWERED)
            update_copy(self.attachment, charge)
            if script_call.operation == LEASE:
                install(self.host.memory, charge, script_call.sent_at)
                if charge.debt > charge.shape.capacity:
                    cache_refusal(self.attachment, charge)
            elif script_call.operation == TAKE and lacks_tokens(charge):
                cache_refusal(self.attachment, charge)
        if script_call.abandoned:
            self.undo_unspent(script_call, first, count)
        return True

    def fail(self, ScriptCall script_call not None, size_t first, size_t count, *,
             bint may_have_run):
        """Note that no reply will come for some of a call's keys."""
        cdef size_t i
        _check_awaited(script_call, first, count)
        for i in range(first, first + count):
            script_call.parts[i].charge.at = read_clock(self.attachment.clock)
            script_call.parts[i].charge.taken = False
            self.end_part(script_call, &script_call.parts[i], UNKNOWN if may_have_run else NOT_RUN)

    @cython.final
    cdef void end_part(self, ScriptCall script_call, Part* part, Fate fate) noexcept:
        part.fate = fate
        script_call.awaited -= 1
        end_claim(self.attachment, &part.charge, part.claim, fate != NOT_RUN)
        if part.is_spent and fate != UNKNOWN and not part.charge.taken:
            self.owe(&part.charge)

    @cython.final
    cdef int undo_unspent(self, ScriptCall script_call, size_t first, size_t count) except -1:
        """Give back what Redis granted to a request that no longer wants it."""
        cdef Part* part
        cdef size_t i
        for i in range(first, first + count):
            part = &script_call.parts[i]
            if part.fate == ANSWERED and part.charge.taken and not part.is_spent:
                part.charge.extra = _debt_in_us(&part.charge, read_clock(self.attachment.clock))
                part.charge.source = PENDING
                refund = self.new_counted_call(UNDO, &part.charge, 1)
                Store.undo(self, &part.charge, 1)
                self.send(self, refund)  # even in an outage: a late reply shows that Redis lives
        return 0

    @cython.final
    cdef ScriptCall new_counted_call(self, Operation operation, Charge* charges, size_t count):
        """Build the call for the PENDING charges. It carries their keys' unsent debits too."""
        cdef ScriptCall script_call = empty_script_call(
            operation, count, read_clock(self.attachment.clock), load(&self.state.hosts))
        cdef size_t i
        for i in range(count):
            if charges[i].source == PENDING:
                script_call.append(&charges[i], claim_debit(self.attachment, &charges[i]))
                script_call.parts[script_call.size - 1].position = i
        if script_call.size == 0:
            return None
        add(&self.state.calls, 1)
        return script_call

    @cython.final
    cdef int send_and_forget(self, Operation operation, Charge* charges, size_t count) except -1:
        cdef size_t i
        call = None if self.uses_fallback() else self.new_counted_call(operation, charges, count)
        for i in range(count):
            if charges[i].source == PENDING:
                charges[i].source = HOST
        if call is not None:
            self.send(self, call)
        return 0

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

    cdef int abandon(self, PendingCall call) except -1:
        cdef ScriptCall script_call = <ScriptCall?>call
        script_call.abandoned = True
        return self.undo_unspent(script_call, 0, script_call.size)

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
                    self.attachment, charge, price_of(&(<Rate>charge.rate).shape, charge.cost)):
                charge.source = HOST
            if charge.taken and charge.source != HOST:
                charge.extra = _debt_in_us(charge, now)
                charge.source = PENDING
                owed = True
        return self.send_and_forget(operation, charges, count) if owed else 0

    cdef int undo(self, Charge* charges, size_t count) except -1:
        self.give_back(UNDO, charges, count)
        return Store.undo(self, charges, count)

    cdef int refund(self, Charge* charges, size_t count) except -1:
        self.give_back(REFUND, charges, count)
        return Store.refund(self, charges, count)


cdef inline uint64_t _debt_in_us(const Charge* charge, uint64_t now) noexcept:
    if charge.shape.kind == CALENDAR:  # nothing has drained, so all of the price can be undone
        return charge.shape.deepest // charge.shape.token
    return debt_since(charge, now) // (1000 * charge.shape.ticks_per_ns)


cdef int _check_awaited(ScriptCall script_call, size_t first, size_t count) except -1:
    cdef size_t i
    for i in range(first, first + count):
        if i >= script_call.size or script_call.parts[i].fate != AWAITED:
            raise ValueError("the call awaits no such key")
    return 0
