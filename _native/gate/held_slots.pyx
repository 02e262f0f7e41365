"""What a running request holds under one rule: concurrency slots and a route breaker's call."""

cimport cython

from ..breaker.state_machine cimport ADMITTED
from ..base.clock cimport read_clock
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport SERVED
from ..breaker.outcomes cimport (
    ABANDONED, CANCELLED, CUT_SHORT, FAILURE, NEITHER, SUCCESS, Outcome, finish_call, judge_error,
)
from .priority cimport note_sighting, outranks_others, place_of, take_in_turn
from ..shm.records cimport count
from ..shm.slots cimport adaptive_slots_of, key_slots_of, release_slot, take_slot

from ..base.refusals import key_is_busy, overloaded


cdef HeldSlots new_held_slots(CompiledRule rule, Attachment attachment):
    cdef HeldSlots held = HeldSlots.__new__(HeldSlots)
    held.rule = rule
    held.attachment = attachment
    return held


@cython.final
@cython.no_gc  # so that the collector cannot clear `rule` before `__del__` runs
cdef class HeldSlots:
    """Releases everything when it is freed. A shadow rule sets `would_refuse` but never refuses."""

    def __del__(self):
        if self.rule is not None:
            self.release()

    cdef bint take(self, uint64_t resource, uint64_t limit, Slot* slot, const Turn* turn) except -1:
        """Take a slot, unless it is another request's turn."""
        cdef Host host = self.attachment.host
        cdef uint64_t place
        cdef bint by_priority
        if limit == 0:
            return True
        own_worker_id(host)
        by_priority = self.goes_by_priority(resource, turn)
        place = place_of(turn, slot != &self.key_slot)
        waiters = host.wait_queues.get(resource) if host.wait_queues else None
        if waiters is None or place <= <uint64_t>(<list>waiters)[0].place:
            if (take_in_turn(host, resource, limit, turn, slot, &self.marker) if by_priority
                    else take_slot(host, resource, limit, slot)):
                return True
        self.would_refuse = True
        self.full_resource, self.place = resource, place
        self.lacks_key_slot = slot == &self.key_slot
        if by_priority:
            note_sighting(self.attachment, resource, turn.priority)
            self.outranks = self.outranks or outranks_others(
                self.attachment, resource, turn.priority)
        return self.rule.shadow

    cdef bint take_slots(self, uint64_t key, bint is_extra, const Turn* turn) except -1:
        cdef CompiledRule rule = self.rule
        cdef uint64_t now, worker_id
        self.would_refuse = False
        if not self.take(key_slots_of(key), rule.concurrency_per_key, &self.key_slot, turn):
            return False
        if is_extra:
            return True
        if rule.adaptive_limit is None:
            return self.take(rule.record.digest, rule.concurrency, &self.slot, turn)
        now, worker_id = read_clock(self.attachment.clock), own_worker_id(self.attachment.host)
        rule.adaptive_limit.refresh(self.attachment.host.memory.load.resets)
        if self.take(adaptive_slots_of(rule.record.digest, worker_id),
                     rule.adaptive_limit.allowance(worker_id, turn.rank, now), &self.slot, turn):
            return True
        rule.adaptive_limit.on_reject(turn.rank, now)
        return False

    cdef bint goes_by_priority(self, uint64_t resource, const Turn* turn) noexcept:
        """Whether the resource is a numeric `concurrency`, under a guard that has priorities."""
        return turn.max_wait != 0 and resource == self.rule.record.digest and not self.rule.shadow

    cdef bint waits_by_priority(self) noexcept:
        """Whether its priority lets the request wait for the slot that it last lacked."""
        return self.outranks and self.full_resource == self.rule.record.digest

    cdef uint64_t longest_wait(self, const Turn* turn, bint by_priority) noexcept:
        if by_priority:
            return max(self.rule.wait, self.rule.max_wait or turn.max_wait)
        return self.rule.wait

    cdef object enter_breaker(self):
        """Start a call on the route's breaker. Return the refusal, or None if it is admitted."""
        cdef int verdict = self.rule.breaker.admit(&self.call, True)  # an upload may be slow
        if verdict == ADMITTED:
            return None
        self.would_refuse = True
        return None if self.rule.shadow else self.rule.breaker.refusal(verdict)

    cdef void begin(self, int rank) noexcept:
        if self.rule.adaptive_limit is not None:
            self.rule.adaptive_limit.begin(&self.flight, rank, read_clock(self.attachment.clock))
        if self.call.worker_id:
            count(self.rule.breaker._record, SERVED)

    cdef object refusal(self):
        """For the slot that it last lacked."""
        return (key_is_busy if self.lacks_key_slot else overloaded)(self.rule.record.name)

    cdef int judge(
        self, int status, object error, bint complete, bint is_excused, bint is_late
    ) except -1:
        """Classify how the request ended, and record that outcome in the breaker."""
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
        # A disconnect may have caused the app's error, and a stalled stream may be the client's
        # fault.
        if outcome in (ABANDONED, CANCELLED) or outcome == FAILURE and self.call.is_abandoned:
            outcome = ABANDONED if self.call.has_answered else CANCELLED
        if outcome == CUT_SHORT or is_late and outcome in (FAILURE, CANCELLED):
            outcome = ABANDONED if self.call.has_answered else CUT_SHORT
        return finish_call(self.rule.breaker, &self.call, outcome)

    cdef int release(self) except -1:
        """Release the slots and end the breaker call with no result. Safe to repeat."""
        release_slot(self.attachment.host, &self.slot)
        release_slot(self.attachment.host, &self.key_slot)
        if self.marker.cell != NULL:
            release_slot(self.attachment.host, &self.marker)
        if self.flight.is_open:
            self.rule.adaptive_limit.end(&self.flight, read_clock(self.attachment.clock))
        if self.call.worker_id:
            finish_call(self.rule.breaker, &self.call, NEITHER)
        return 0
