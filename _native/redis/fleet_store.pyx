"""The store of a host in a fleet: Redis has the buckets, and host memory caches them.

A charge is decided by the first of these that can: its lease (leases.pyx), a cached refusal, or a
script call (script_call.pyx). Each reply is copied into the key's bucket in host memory. That
*local copy* says when a cached refusal ends, and is where the local fallback starts in an outage.
While some workers use the fallback and others Redis, replies may raise its debt but not lower it.
"""

cimport cython
from libc.stdint cimport uint64_t

from hashlib import sha256

from ..base.atomics cimport add, load
from ..base.clock cimport NEVER, SECOND, read_clock
from ..base.siphash cimport rehash
from ..ratelimit.bucket cimport delay_for
from ..ratelimit.charges cimport (
    HOST, LEASED, PENDING, REFUSAL_SALT, Charge, copy_to_host, debt_since, lacks_tokens, overwrite,
)
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport (
    LEASE, NEEDS_REDIS, REFUND, SHORT, TAKE, TAKEN, UNDO, Operation, PendingCall, Store,
)
from ..shm.host cimport Attachment
from ..shm.layout cimport Lease
from .fallback cimport FallbackStore, scale_to_share
from .leases cimport find_lease, install, note_demand, put_back, spend, unspent
from .script_call cimport ScriptCall, new_script_call

# A refusal is cached as a separate drained bucket, which refills in two seconds. For the first
# TRUSTED of those, the local copy may refuse the key. After that only `precharge` reads it.
cdef Rate CACHED_REFUSAL = Rate(1, 2 * SECOND, 1, b"")
CACHED_REFUSAL.shape.interval = 0  # it is no setting of the limit
# Short enough for an operator's reset, start-up and all, to be in force within a second.
cdef uint64_t TRUSTED = 7 * SECOND // 10


cdef class FleetStore(FallbackStore):
    """Decides what to send to Redis, and leaves the network to two callables.

    ``start(store)`` is called on first use in each process. ``send(store, script_call)`` must not
    block, and passes the reply to `answer`. Without ``send``, the store stays in the local
    fallback. ``prefix`` starts every Redis key, and gives the secret with which all hosts hash
    clients' keys.
    """

    cdef uint64_t timeout

    def __init__(self, Attachment attachment not None, uint64_t timeout, bytes prefix not None,
                 start=None, send=None):
        FallbackStore.__init__(self, attachment, start, send)
        self.timeout = timeout
        attachment.join_fleet(prefix, sha256(prefix).digest())

    def answer(self, ScriptCall script_call not None, bytes reply not None):
        """Apply Redis's reply to a call. False if the reply is malformed."""
        cdef Charge* charge
        cdef size_t i
        if not script_call.read(reply, read_clock(self.attachment.clock)):
            return False
        for i in range(script_call.size):
            charge = &script_call.charges[i]
            self.update_copy(charge)
            if script_call.operation == LEASE:
                install(self.host.memory, charge, script_call.sent_at)
                if charge.debt > charge.shape.capacity:
                    self.cache_refusal(charge)
            elif script_call.operation == TAKE and lacks_tokens(charge):
                self.cache_refusal(charge)
        if script_call.abandoned:
            self.undo(script_call.charges, script_call.size)
        return True

    @cython.final
    cdef int update_copy(self, const Charge* charge) except -1:
        cdef Charge known = charge[0]
        if self.used_fallback_lately(charge.at):
            Store.look(self, &known, 1)
            if known.debt >= charge.debt:  # Redis knows nothing of what was spent without it
                if charge.shape.capacity - min(charge.shape.capacity, charge.debt) >= charge.price:
                    known = self.refusal_of(charge)  # or the copy would keep refusing the key
                    overwrite(&self.host.table, self.attachment.clock, &known, 0)
                return 0
        copy_to_host(&self.host.table, self.attachment.clock, charge)
        return 0

    @cython.final
    cdef Charge refusal_of(self, const Charge* charge) noexcept:
        cdef Charge refusal = charge[0]
        refusal.digest = rehash(charge.digest, REFUSAL_SALT)
        refusal.shape = &CACHED_REFUSAL.shape
        return refusal

    @cython.final
    cdef void cache_refusal(self, const Charge* charge) noexcept:
        cdef Charge refusal = self.refusal_of(charge)
        overwrite(&self.host.table, self.attachment.clock, &refusal, refusal.shape.capacity)

    @cython.final
    cdef bint was_refused(self, const Charge* charge, uint64_t within) except -1:
        cdef Charge refusal = self.refusal_of(charge)
        Store.look(self, &refusal, 1)
        return refusal.debt + within * refusal.shape.ticks_per_ns > refusal.shape.capacity

    @cython.final
    cdef int precharge(self, const Charge* charge) except -1:
        """Debit a refused key's local copy early, so that only one request calls for its token."""
        cdef uint64_t debt = charge.debt + charge.price
        if debt + charge.price > charge.shape.capacity and self.was_refused(charge, 2 * SECOND):
            self.cache_refusal(charge)
            if not lacks_tokens(charge):
                overwrite(&self.host.table, self.attachment.clock, charge, debt)
        return 0

    @cython.final
    cdef ScriptCall new_counted_call(self, Operation operation, Charge* charges, size_t count):
        cdef ScriptCall script_call = new_script_call(
            operation, charges, count, read_clock(self.attachment.clock), load(&self.state.hosts))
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
        cdef Charge* charge
        cdef Lease* lease
        cdef size_t i
        if count == 0:
            return TAKEN
        if self.uses_fallback():
            return self.take_locally(charges, count)
        scale_to_share(charges, count, 1)
        Store.look(self, charges, count)
        for i in range(count):
            charge = &charges[i]
            charge.source = HOST
            lease = find_lease(self.host.memory, charge)
            if not (charge.price == 0 or charge.price == NEVER
                    or lease != NULL and spend(lease, charge)
                    or lacks_tokens(charge) and self.was_refused(charge, TRUSTED)):
                charge.source = PENDING
                result = result and NEEDS_REDIS
            elif lacks_tokens(charge) and not charge.shadow:
                result = SHORT
        return NEEDS_REDIS if result == NEEDS_REDIS else self.conclude(result, charges, count)

    @cython.final
    cdef int conclude(self, int result, Charge* charges, size_t count) except -1:
        """Count the demand, renew the leases that need it, and keep all or nothing."""
        cdef Charge* charge
        cdef Charge renewal
        cdef uint64_t wanted
        cdef size_t i
        for i in range(count):
            charge = &charges[i]
            if charge.source == PENDING:
                charge.source = HOST  # something else refused it first
            elif result == TAKEN or lacks_tokens(charge):
                wanted = note_demand(self.host.memory, charge, charge.taken, self.timeout)
                if wanted:
                    renewal = charge[0]
                    renewal.source = PENDING
                    renewal.extra = wanted
                    self.send_and_forget(LEASE, &renewal, 1)
            self.count_unspent(charge)
        if result == SHORT:
            self.undo(charges, count)
        return result

    @cython.final
    cdef void count_unspent(self, Charge* charge) noexcept:
        """Take the lease's unspent tokens off the debt: Redis counts them as spent."""
        cdef Lease* lease = find_lease(self.host.memory, charge)
        if lease != NULL and charge.debt <= charge.shape.capacity:
            charge.debt -= min(charge.debt, unspent(lease, charge.at) * charge.shape.token)

    cdef PendingCall script_call(self, Operation operation, Charge* charges, size_t count):
        cdef size_t i
        if operation != TAKE and self.uses_fallback():
            return None
        for i in range(count):
            if operation != TAKE:
                charges[i].extra = 0
                charges[i].source = PENDING if charges[i].shape.burst else HOST
            elif charges[i].source == PENDING:
                charges[i].extra = charges[i].max_delay // 1000
                charges[i].max_delay = charges[i].extra * 1000
                self.precharge(&charges[i])
        return self.new_counted_call(operation, charges, count)

    cdef int settle(self, PendingCall call, Charge* charges, size_t count) except -1:
        cdef ScriptCall script_call = <ScriptCall?>call
        cdef int result = TAKEN
        cdef size_t i, replied = 0
        if not script_call.answered:
            self.abandon(script_call)
            if script_call.operation != TAKE:
                return SHORT
            self.undo(charges, count)
            return self.take_locally(charges, count)
        for i in range(count):
            if charges[i].source == PENDING:
                charges[i] = script_call.charges[replied]
                replied += 1
            if lacks_tokens(&charges[i]) and not charges[i].shadow:
                result = SHORT
        if script_call.operation == TAKE:
            return self.conclude(result, charges, count)
        return TAKEN

    cdef int abandon(self, PendingCall call) except -1:
        cdef ScriptCall script_call = <ScriptCall?>call
        script_call.abandoned = True
        return self.undo(script_call.charges, script_call.size) if script_call.answered else 0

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
                charge.delay = delay_for(charge.shape, charge.debt, charge.price)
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
            if charge.taken and charge.source != HOST:
                charge.extra = debt_since(charge, now) // (1000 * charge.shape.ticks_per_ns)
                charge.source = PENDING
                owed = True
        return self.send_and_forget(operation, charges, count) if owed else 0

    cdef int undo(self, Charge* charges, size_t count) except -1:
        self.give_back(UNDO, charges, count)
        return Store.undo(self, charges, count)

    cdef int refund(self, Charge* charges, size_t count) except -1:
        self.give_back(REFUND, charges, count)
        return Store.refund(self, charges, count)
