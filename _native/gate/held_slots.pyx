"""What one rule has a request hold while it runs: slots, and a call of the route's breaker."""

cimport cython

from ..breaker.state_machine cimport ADMITTED
from ..base.clock cimport read_clock
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport SERVED
from ..breaker.outcomes cimport (
    ABANDONED, CANCELLED, FAILURE, NEITHER, SUCCESS, Outcome, finish_call, judge_error,
    note_abandoned, note_answer,
)
from ..shm.records cimport count
from ..base.siphash cimport rehash
from ..shm.slots cimport adaptive_slots_of, release_slot, take_slot


cdef HeldSlots new_held_slots(CompiledRule rule, Attachment attachment):
    cdef HeldSlots held = HeldSlots.__new__(HeldSlots)
    held.rule = rule
    held.attachment = attachment
    return held


@cython.final
@cython.no_gc  # so that the collector cannot clear its rule before it has let go
cdef class HeldSlots:
    """It lets go when it is dropped. Under a shadow rule it notes what it `fell_short` of, only."""

    def __del__(self):
        if self.rule is not None:
            self.release()

    cdef bint take(self, uint64_t resource, uint64_t limit, Slot* slot, uint64_t arrival) except -1:
        """Take a slot, unless others in this process have been waiting longer for it."""
        cdef Host host = self.attachment.host
        if limit == 0:
            return True
        own_worker_id(host)
        line = host.lines.get(resource) if host.lines else None
        if line is None or 0 < arrival <= <uint64_t>(<list>line)[0].arrival:
            if take_slot(host, resource, limit, slot):
                return True
        self.fell_short = True
        self.lacking = resource
        return self.rule.shadow

    cdef bint take_slots(self, uint64_t key, bint repeat, uint64_t arrival) except -1:
        cdef CompiledRule rule = self.rule
        cdef uint64_t now, worker_id
        self.fell_short = False
        # Not the bare key: a global one is the rule's own hash.
        if not self.take(rehash(key, 1), rule.concurrency_per_key, &self.key_slot, arrival):
            return False
        if repeat:
            return True
        if rule.adaptive_limit is None:
            return self.take(rule.record.digest, rule.concurrency, &self.slot, arrival)
        now, worker_id = read_clock(self.attachment.clock), own_worker_id(self.attachment.host)
        rule.adaptive_limit.refresh(self.attachment.host.memory.load.resets)
        if self.take(adaptive_slots_of(rule.record.digest, worker_id),
                     rule.adaptive_limit.allowance(worker_id, now), &self.slot, arrival):
            return True
        rule.adaptive_limit.on_reject(now)
        return False

    cdef object pass_breaker(self):
        """The refusal, or None."""
        cdef int verdict = self.rule.breaker.admit(&self.call, True)  # an upload may be slow
        if verdict == ADMITTED:
            return None
        self.fell_short = True
        return None if self.rule.shadow else self.rule.breaker.refusal(verdict)

    cdef void begin(self) noexcept:
        if self.rule.adaptive_limit is not None:
            self.rule.adaptive_limit.begin(&self.flight, read_clock(self.attachment.clock))
        if self.call.worker_id:
            count(self.rule.breaker._record, SERVED)

    cdef int uploaded(self) except -1:
        """The whole request is here. The time until now was the client's, not the route's."""
        if self.call.worker_id and not self.call.has_answered:
            self.call.waits_since = read_clock(self.attachment.clock)
        return 0

    cdef int answered(self, int status) except -1:
        """A part of a streamed response is going out."""
        if self.call.worker_id and 0 < status < 400:
            note_answer(self.rule.breaker, &self.call)
        return 0

    cdef int abandoned(self) except -1:
        """The client has left, after sending its whole request."""
        if self.call.worker_id:
            note_abandoned(self.rule.breaker, &self.call)
        return 0

    cdef int judge(self, int status, object error, bint complete, bint is_excused) except -1:
        """Tell the breaker how the request ended."""
        cdef Outcome outcome
        if is_excused:
            outcome = NEITHER
        elif isinstance(error, Exception):
            outcome = judge_error(self.rule.breaker, error)
        elif status >= 400:
            outcome = FAILURE if status >= 500 else NEITHER
        elif error is not None:
            outcome = judge_error(self.rule.breaker, error)
        elif complete and status:
            outcome = SUCCESS
        else:
            outcome = ABANDONED if self.call.has_answered or self.call.is_abandoned else NEITHER
        # The client's leaving may be what the app raised; and only the client sets a stream's pace.
        if outcome in (ABANDONED, CANCELLED) or outcome == FAILURE and self.call.is_abandoned:
            outcome = ABANDONED if self.call.has_answered else CANCELLED
        return finish_call(self.rule.breaker, &self.call, outcome)

    cdef int release(self) except -1:
        """Safe to repeat."""
        release_slot(self.attachment.host, &self.slot)
        release_slot(self.attachment.host, &self.key_slot)
        if self.flight.is_open:
            self.rule.adaptive_limit.end(&self.flight, read_clock(self.attachment.clock))
        if self.call.worker_id:
            finish_call(self.rule.breaker, &self.call, NEITHER)
        return 0
