"""Builds a host's script calls, and applies each reply, or the lack of one, to host memory.

That happens whether or not the request still waits. So a reply that is late still updates the local
copy, and what it grants to a request that has gone is given back.
"""

from ..base.atomics cimport add, load
from ..base.clock cimport read_clock
from ..ratelimit.bucket cimport BAN, CALENDAR
from ..ratelimit.charges cimport HOST, PENDING, debt_since, lacks_tokens
from ..ratelimit.store cimport LEASE, TAKE, UNDO, PendingCall, Store
from ..shm.records cimport Record
from .debits cimport claim_debit, end_claim
from .leases cimport install
from .local_copy cimport cache_refusal, update_copy
from .script_call cimport ANSWERED, AWAITED, NOT_RUN, UNKNOWN, empty_script_call


cdef class CallingStore(FallbackStore):
    """The part of ``FleetStore`` that follows a call from its making to its end."""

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

    cdef void end_part(self, ScriptCall script_call, Part* part, Fate fate) noexcept:
        part.fate = fate
        script_call.awaited -= 1
        # A ban that may be lost is sent again. Unlike tokens, it does no harm by landing twice.
        end_claim(self.attachment, &part.charge, part.claim,
                  fate == ANSWERED or fate == UNKNOWN and part.charge.shape.kind != BAN)
        if part.is_spent and fate != UNKNOWN and not part.charge.taken:
            self.owe(&part.charge)

    cdef int undo_unspent(self, ScriptCall script_call, size_t first, size_t count) except -1:
        """Give back what Redis granted to a request that no longer wants it."""
        cdef Part* part
        cdef size_t i
        for i in range(first, first + count):
            part = &script_call.parts[i]
            if part.fate == ANSWERED and part.charge.taken and not part.is_spent:
                part.charge.extra = debt_in_us(&part.charge, read_clock(self.attachment.clock))
                part.charge.source = PENDING
                refund = self.new_counted_call(UNDO, &part.charge, 1)
                Store.undo(self, &part.charge, 1)
                self.send(self, refund)  # even in an outage: a late reply shows that Redis lives
        return 0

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

    cdef int send_and_forget(self, Operation operation, Charge* charges, size_t count) except -1:
        cdef size_t i
        call = None if self.uses_fallback() else self.new_counted_call(operation, charges, count)
        for i in range(count):
            if charges[i].source == PENDING:
                charges[i].source = HOST
        if call is not None:
            self.send(self, call)
        return 0

    cdef int abandon(self, PendingCall call) except -1:
        cdef ScriptCall script_call = <ScriptCall?>call
        script_call.abandoned = True
        return self.undo_unspent(script_call, 0, script_call.size)


cdef uint64_t debt_in_us(const Charge* charge, uint64_t now) noexcept:
    """The `extra` of an UNDO: see bucket.lua."""
    if charge.shape.kind == CALENDAR:  # nothing has drained, so all of the price can be undone
        return charge.shape.deepest // charge.shape.token
    return debt_since(charge, now) // (1000 * charge.shape.ticks_per_ns)


cdef int _check_awaited(ScriptCall script_call, size_t first, size_t count) except -1:
    cdef size_t i
    for i in range(first, first + count):
        if i >= script_call.size or script_call.parts[i].fate != AWAITED:
            raise ValueError("the call awaits no such key")
    return 0
