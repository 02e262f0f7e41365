"""Admission of one request: check breakers, take tokens, then take slots. All or nothing."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING

from ..base.deadlines cimport is_due
from ..breaker.outcomes cimport note_abandoned, note_answer, note_upload
from ..breaker.state_machine cimport IS_OPEN
from ..ratelimit.bans cimport prepare_ban
from ..ratelimit.calendars cimport enter_window
from ..ratelimit.charges cimport lacks_tokens, longest_delay, prepare
from .applied cimport (
    can_wait_for_tokens, count_keys, count_refused, count_refused_by_view, find_by_delay,
    find_denying_in_outage, find_open_breaker, note_strikes, release_all, take_all_slots,
    undo_scaled,
)
from .finishing cimport finish_all, tell_all
from ..base.clock cimport as_seconds
from ..http.headers cimport add_headers
from .held_slots cimport new_held_slots
from ..shm.layout cimport SERVED, SHADOWED, WAS_REFUSED_BY_VIEW, WAS_REFUSED, WAS_SERVED
from ..ratelimit.store cimport DENIED, SHORT, TAKEN
from ..overload.demand cimport HIGH, rank_of
from .priority cimport default_max_wait
from ..ratelimit.rate cimport Rate
from ..shm.records cimport count, count_request, host_digest
from ..overload.scaling cimport ScaledBuckets, is_scaled

from ..base.refusals import (
    RateLimited, Refused, banned, rate_limited, redis_unavailable, scaled_down,
)
from .finishing import EXCUSED, RAISED  # no-cython-lint

# Keys in the environ or scope, like those two.
# True once a refusal has been turned into a response, which other adapters then leave alone.
ANSWERED = "pyguard.answered"
# A list of the permits from the view's limits. None in it means that the view raised a refusal.
VIEW_PERMITS = "pyguard.view_permits"
cdef str _VIEW_PERMITS = VIEW_PERMITS


cpdef bint is_event_stream(list headers) except -1:
    """Whether these are server-sent events, which count as answered once the headers are sent."""
    for name, value in headers:
        if len(name) == 12 and name.lower() == "content-type":
            return value.lower().startswith("text/event-stream")
    return False


cdef void _move(Charge* to, const Charge* charges, size_t size) noexcept:
    """Copy charges, and correct any `shape` that points into its own charge."""
    cdef size_t i
    for i in range(size):
        to[i] = charges[i]
        if charges[i].shape == &charges[i].share:
            to[i].shape = &to[i].share


cdef bint _supersede(Request request, CompiledRule rule, uint64_t key) except -1:
    """Whether a limit of the view has charged this bucket already. If so, unlist that charge."""
    cdef Permit earlier
    cdef AppliedRule applied
    cdef bint found = False
    cdef size_t i
    for earlier in request.fields.get(_VIEW_PERMITS) or ():
        applied = None if earlier is None or earlier.refusal is not None else earlier.applied_rules
        while applied is not None:
            if applied.rule.record is rule.record and applied.key == key:
                found = True
                for i in range(applied.first, applied.last):
                    earlier.charges[i].listed = False
            applied = applied.next
    return found


@cython.final
@cython.freelist(8)
cdef class Permit:
    """The gate's decision on a request, and whatever the request holds.

    - `refusal` is set: answer with it. Nothing is held.
    - `waiting` is set: nothing is held yet, and a `Waiter` must finish the decision. Unless
      `may_wait` is set too, it is for a script call to Redis, which priority may then extend.
    - Otherwise the request is admitted. If `needs_finish` is set, call `finish` after the response.
      If it has only a deadline, `end_deadline` will do.
    """

    def __cinit__(self):
        self.charges = self.inline_charges
        self.room = INLINE_CHARGES

    @property
    def is_admitted(self):
        return not self.waiting and self.refusal is None

    cdef void use_priority(self, uint64_t max_wait) noexcept:
        """Have priority decide who gets a slot. `max_wait` is the guard's, or 0."""
        self.turn.max_wait = max_wait or default_max_wait()

    cdef int make_room(self, size_t more) except -1:
        cdef bytearray spilled
        if self.size + more > self.room:
            spilled = bytearray(2 * (self.size + more) * sizeof(Charge))
            _move(<Charge*>PyByteArray_AS_STRING(spilled), self.charges, self.size)
            self.spilled_charges = spilled
            self.charges = <Charge*>PyByteArray_AS_STRING(spilled)
            self.room = 2 * (self.size + more)
        return 0

    cdef int append(self, AppliedRule applied) except -1:
        if self.applied_rules is None:
            self.applied_rules = applied
        else:
            (<AppliedRule>self.last_applied).next = applied
        self.last_applied = <PyObject*>applied
        return 0

    cdef int merge(self, Permit other) except -1:
        """Move another permit's rules, with their charges and slots, to the end of this one."""
        cdef AppliedRule applied = other.applied_rules
        self.make_room(other.size)
        _move(self.charges + self.size, other.charges, other.size)
        while applied is not None:
            applied.first += self.size
            applied.last += self.size
            self.append(applied)
            applied = applied.next
        self.size += other.size
        self.may_wait |= other.may_wait
        self.has_own_queue |= other.has_own_queue
        self.needs_finish |= other.needs_finish
        self.has_breaker |= other.has_breaker
        if other.deadline is not None:
            self.deadline, other.deadline = other.deadline, None
        other.applied_rules = None
        other.size = other.needs_finish = 0
        return 0

    cdef int merge_view_permits(self) except -1:
        """Merge the permits from the view's limits into this one.

        Their headers are then written, and their slots released, with the rest. If one was refused,
        the view has not run, so all of the request's tokens are returned.
        """
        cdef Permit inner
        if not self.request.has(_VIEW_PERMITS) or self.is_for_view:
            return 0
        for inner in self.request.raw.pop(_VIEW_PERMITS):
            if inner is None:
                self.mark_refused_by_view()
                continue
            self.merge(inner)
            if inner.refusal is not None:
                self.view_was_refused = True
                self.undo()
                self.mark_refused_by_view()
        if self.finished:  # they were issued after the response, as on an open WebSocket
            release_all(self.applied_rules)
        return 0

    cdef void mark_refused_by_view(self) noexcept:
        """Count a refusal by the view. The request stays in `served`, as counters never fall."""
        if self.served:
            count_request(self.store.attachment.host, WAS_REFUSED_BY_VIEW)
        self.served = False
        count_refused_by_view(self.applied_rules)

    cdef int add_rule(
        self, CompiledRule rule, tuple rates, uint64_t key, double cost, bint is_extra
    ) except -1:
        cdef AppliedRule applied = AppliedRule.__new__(AppliedRule)
        cdef Charge* charge
        self.make_room(len(rates))
        applied.rule = rule
        applied.rates = rates
        applied.is_extra = is_extra
        applied.first = self.size
        for rate in rates:
            charge = &self.charges[self.size]
            prepare(charge, rule.record, <Rate?>rate, key, cost, rule.on_outage, rule.exact)
            if (<Rate>rate).calendar is not None:
                enter_window(charge)
            charge.shadow = rule.shadow
            charge.listed = rule.is_listed and not is_extra
            self.size += 1
        applied.last = self.size
        self.append(applied)
        self.may_wait |= rule.wait > 0
        self.has_own_queue |= rule.wait > 0
        self.needs_finish |= rule.charge_when is not None
        if self.is_for_view:
            applied.key = host_digest(rule.record, key)
            if _supersede(self.request, rule, applied.key):  # it adds its cost, and nothing else
                applied.is_extra = True
                return 0
        if rule.holds:
            self.has_own_queue |= not rule.shadow and (
                rule.adaptive_limit is not None
                or rule.concurrency > 0 and self.request.priority == HIGH)
            applied.key = host_digest(rule.record, key)
            applied.held = new_held_slots(rule, self.store.attachment)
            self.has_breaker |= rule.breaker is not None
            self.needs_finish = True
        return 0

    cdef int add_ban(self, uint64_t key) except -1:
        """Have the rule that was added last look for a ban of this key, unless it has no rate."""
        cdef AppliedRule applied = <AppliedRule>self.last_applied
        if applied.last > applied.first:
            self.make_room(1)
            prepare_ban(&self.charges[self.size], applied.rule.record, key)
            self.size = applied.last = self.size + 1
            applied.has_ban = True
        return 0

    cdef int enter(self) except -1:
        cdef int result
        count_keys(self.applied_rules, self.request)  # first, while the buckets load from memory
        if is_scaled(self.store.attachment.host.memory) and not self.take_scaled():
            return 0
        if self.has_breaker:
            applied = find_open_breaker(self.applied_rules)
            if applied is not None:
                return self.refuse(applied, applied.rule.breaker.refusal(IS_OPEN))
        result = self.store.take(self.charges, self.size)
        if result == TAKEN and (not self.needs_finish or self.take_slots()):
            return self.admit()
        if result == DENIED or result == SHORT and not can_wait_for_tokens(
                self.applied_rules, self.charges):
            return self.refuse_for_tokens(result)
        if self.refusal is None:
            self.store.undo(self.charges, self.size)
            self.waiting = True
        return 0

    cdef bint take_scaled(self) except -1:
        cdef AppliedRule applied = self.applied_rules
        cdef uint64_t delay
        while applied is not None:
            if applied.rule.adaptive:
                applied.scaled = ScaledBuckets.__new__(ScaledBuckets)
                delay = applied.scaled.take(self.store.attachment, self.charges + applied.first,
                                            applied.last - applied.first, applied.rule.is_global)
                if delay:
                    self.store.look(self.charges, self.size)
                    if not can_wait_for_tokens(self.applied_rules, self.charges):
                        self.refuse_for_tokens(SHORT)  # over its own quota, whatever the load
                    else:  # the scale may be back at 100% before a slow bucket's next token
                        self.refuse(
                            applied, scaled_down(applied.rule.record.name, min(delay / 1e9, 30)))
                    return False
            applied = applied.next
        return True

    cdef int undo(self) except -1:
        """Give back every token."""
        undo_scaled(self.applied_rules)
        return self.store.undo(self.charges, self.size)

    cdef bint take_slots(self) except -1:
        """Take every slot and breaker call, or none. False with no refusal means "wait"."""
        cdef AppliedRule applied
        self.turn.priority = self.request.priority
        self.turn.rank = rank_of(self.request.priority, self.request.standing)
        applied = take_all_slots(self.applied_rules, &self.turn)
        if applied is not None:
            self.blocker = applied
            release_all(self.applied_rules)
            if applied.held.waits_by_priority():
                self.may_wait = self.has_own_queue = True
            elif applied.rule.wait == 0:
                self.refuse(applied, applied.held.refusal())
            return False
        applied = self.applied_rules
        while applied is not None:
            if applied.rule.breaker is not None and not applied.is_extra:
                refusal = applied.held.enter_breaker()
                if refusal is not None:
                    release_all(self.applied_rules)
                    self.refuse(applied, refusal)
                    return False
            applied = applied.next
        return True

    cdef int admit(self) except -1:
        cdef AppliedRule applied = self.applied_rules
        cdef bint shadowed
        cdef size_t i
        self.waiting = False
        if not self.is_for_view:
            self.served = True
            count_request(self.store.attachment.host, WAS_SERVED)
        while applied is not None:
            shadowed = False
            if applied.rule.shadow:
                shadowed = applied.held is not None and applied.held.would_refuse
                for i in range(applied.first, applied.last):
                    shadowed |= lacks_tokens(&self.charges[i])
                if shadowed:  # a refusal would have cost nothing
                    self.store.undo(self.charges + applied.first, applied.last - applied.first)
            if not applied.is_extra:
                applied.served = not shadowed
                count(applied.rule.record, SHADOWED if shadowed else SERVED)
                if shadowed:
                    applied.rule.lists.note_refused(self.request, applied.listed_key, None)
                if applied.held is not None:
                    applied.held.begin(self.turn.rank)
            applied = applied.next
        return 0

    cdef int refuse(self, AppliedRule applied, object refusal) except -1:
        cdef size_t i
        self.refusal = refusal
        self.waiting = self.needs_finish = False
        self.deadline = None
        self.free_worker()
        count_refused(self.applied_rules, self.request, applied, refusal)
        if not self.is_for_view:
            count_request(self.store.attachment.host, WAS_REFUSED)
        self.undo()
        if not isinstance(refusal, RateLimited):
            self.store.look(self.charges, self.size)
            for i in range(self.size):
                self.charges[i].delay = 0
        return 0

    cdef int refuse_for_tokens(self, int result) except -1:
        """Refuse in the name of the rule with the longest delay, which covers all the others."""
        cdef uint64_t delay = longest_delay(self.charges, self.size)
        if result == DENIED:
            applied = find_denying_in_outage(self.applied_rules)
            return self.refuse(applied, redis_unavailable(applied.rule.record.name))
        applied = find_by_delay(self.applied_rules, self.charges, delay)
        self.undo()  # first, since a ban changes what the charges show
        banning = note_strikes(self.applied_rules, self.store, self.charges, applied)
        applied, delay = banning or applied, longest_delay(self.charges, self.size)
        refusal = rate_limited if banning is None else banned
        return self.refuse(applied, refusal(applied.rule.record.name, as_seconds(delay)))

    cdef int add_headers_to(self, list headers, bint binary) except -1:
        self.merge_view_permits()
        return add_headers(headers, self.style, binary, self.charges, self.size,
                           self.refusal is not None or self.view_was_refused)

    def headers(self, bint binary=False):
        """Return the rate-limit headers, as text or as ASGI's lower-case bytes."""
        cdef list headers = []
        self.add_headers_to(headers, binary)
        return headers

    cdef int free_worker(self) except -1:
        """Tell the shedder that the request's work is done, if nothing else needs `finish`."""
        return 0 if self.in_flight is None else self.in_flight.end()

    @property
    def has_deadline(self):
        return self.deadline is not None

    cpdef end_deadline(self):
        """Note that the app's work is done, though the server may still be sending its result."""
        if self.deadline is not None:
            self.is_late, self.deadline = is_due(self.deadline.deadline), None

    cpdef uploaded(self):
        """Tell route breakers that the request's body has arrived. Latency is timed from here."""
        self.tell_breakers(note_upload)

    cpdef answered(self, int status):
        """Tell route breakers that a part of a streamed response is being sent."""
        if 0 < status < 400:
            self.tell_breakers(note_answer)
        else:
            self.merge_view_permits()

    cpdef abandoned(self):
        """Tell route breakers that the client disconnected after sending its whole request."""
        self.tell_breakers(note_abandoned)

    cdef int tell_breakers(self, CallEvent event) except -1:
        self.merge_view_permits()
        if self.has_breaker and not (self.finished or self.request.has(EXCUSED)):
            tell_all(self.applied_rules, event)
        return 0

    cpdef finish(self, int status, object error, bint complete):
        """Record the outcome, refund under `charge_when`, and release the slots. Safe to repeat.

        `status` is 0 if none was given, `error` is what the app raised, and `complete` is false if
        the response was cut short.
        """
        self.free_worker()
        self.merge_view_permits()
        if self.deadline is not None:
            self.end_deadline()
        if not status and isinstance(error, Refused):
            self.mark_refused_by_view()
        if self.finished or not self.needs_finish:
            return
        self.finished = True
        finish_all(self.applied_rules, self.store, &self.charges, self.request.raw,
                   status, error, complete, self.is_late)
