"""One request's way through the gate: breakers, then tokens, then slots; all of them or none."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from .breaker cimport ADMITTED, FAILURE, IS_OPEN, NEITHER, SUCCESS, Outcome
from .charges cimport DENY, is_short, longest_delay, prepare
from .clock cimport as_seconds, read_clock
from .headers cimport add_headers
from .host cimport own_ticket
from .layout cimport (
    OVERTURNED, REFUSED, REFUSED_ELSEWHERE, SERVED, SHADOWED, WAS_OVERTURNED, WAS_REFUSED,
    WAS_SERVED,
)
from .ledger cimport DENIED, SHORT, TAKEN
from .rate cimport Rate
from .records cimport count, count_refusal, count_request, host_digest, tally
from .scaling cimport Ration, is_scaled
from .siphash cimport vary
from .slots cimport release_slot, take_slot

from .refusals import Refused, overloaded, rate_limited, scaled_down, unverifiable

# Set in the environ or scope when a failure is not the route's fault.
EXCUSED = "pyguard.excused"
# Set there to the exception that a framework has turned into its own 500.
RAISED = "pyguard.raised"
# A list there of the permits of the view's own limits; None stands for a refusal that it raised.
VIEW_PERMITS = "pyguard.view_permits"


cdef void _move(Charge* to, const Charge* charges, size_t size) noexcept:
    cdef size_t i
    for i in range(size):
        to[i] = charges[i]
        if charges[i].shape == &charges[i].share:
            to[i].shape = &to[i].share


@cython.final
@cython.freelist(16)
cdef class Claim:
    """What one rule asks of one request."""


@cython.final
cdef class Permit:
    """What the gate says to a request.

    - `refusal` is set: answer with it. Nothing is held.
    - `waiting`: nothing is held yet, and a `Waiter` has to take it from here. Unless it is
      `patient`, that is only to ask Redis.
    - Otherwise it is admitted. If it `watches`, call `finish` when the response has ended.
    """

    def __cinit__(self):
        self.charges = self.inline_charges
        self.room = INLINE_CHARGES

    def __del__(self):
        if self.watches and not self.finished:
            self.finish(0, None, False)

    def __dealloc__(self):
        if self.charges != self.inline_charges:
            PyMem_Free(self.charges)

    cdef int make_room(self, size_t more) except -1:
        cdef Charge* charges
        if self.size + more > self.room:
            charges = <Charge*>PyMem_Malloc(2 * (self.size + more) * sizeof(Charge))
            if charges == NULL:
                raise MemoryError
            _move(charges, self.charges, self.size)
            if self.charges != self.inline_charges:
                PyMem_Free(self.charges)
            self.charges = charges
            self.room = 2 * (self.size + more)
        return 0

    cdef int append(self, Claim claim) except -1:
        if self.claims is None:
            self.claims = claim
        else:
            self.last_claim.next = claim
        self.last_claim = claim
        return 0

    cdef int absorb_views(self) except -1:
        """Take over the permits that the request got further in, from the limits of its view.

        Their headers are then written, and their slots released, with the rest. If one was
        refused, the view has not run, and the request keeps nothing.
        """
        cdef Permit inner
        cdef Claim claim
        if VIEW_PERMITS not in self.request.raw or self.is_for_view:
            return 0
        for inner in self.request.raw.pop(VIEW_PERMITS):
            if inner is None:
                self.overturn()
                continue
            self.make_room(inner.size)
            _move(self.charges + self.size, inner.charges, inner.size)
            claim = inner.claims
            while claim is not None:
                claim.first += self.size
                claim.last += self.size
                self.append(claim)
                claim = claim.next
            self.size += inner.size
            self.watches |= inner.watches
            self.has_breaker |= inner.has_breaker
            inner.claims = inner.last_claim = None
            inner.size = inner.watches = 0
            if inner.refusal is not None:
                self.view_was_refused = True
                self.undo()
                self.overturn()
        if self.finished:  # they came after the response, as on an open WebSocket
            self.vacate()
        return 0

    cdef void overturn(self) noexcept:
        """The view has refused what was counted as served. Counters never fall, so count that."""
        cdef Claim claim = self.claims
        if self.served:
            count_request(self.host, WAS_OVERTURNED)
        self.served = False
        while claim is not None:
            if claim.served:
                tally(claim.rule.record, OVERTURNED)
            claim.served = False
            claim = claim.next

    cdef int claim(
        self, CompiledRule rule, tuple rates, uint64_t key, double cost, bint repeat
    ) except -1:
        cdef Claim claim = Claim.__new__(Claim)
        cdef Charge* charge
        self.make_room(len(rates))
        claim.rule = rule
        claim.rates = rates
        claim.key = host_digest(rule.record, key)
        claim.repeat = repeat
        claim.first = self.size
        for rate in rates:
            charge = &self.charges[self.size]
            prepare(charge, rule.record, <Rate?>rate, key, cost, rule.on_outage)
            charge.shadow = rule.shadow
            charge.listed = not (rule.shadow or repeat)
            self.size += 1
        claim.last = self.size
        self.append(claim)
        self.patient |= rule.wait > 0
        self.has_breaker |= rule.breaker is not None
        self.watches |= (self.has_breaker or rule.charge_when is not None
                         or rule.concurrency > 0 or rule.concurrency_per_key > 0
                         or rule.governor is not None)
        return 0

    cdef int enter(self) except -1:
        cdef int result
        if is_scaled(self.host.memory) and not self.take_rations():
            return 0
        if self.has_breaker and not self.pass_breakers():
            return 0
        result = self.ledger.take(self.charges, self.size)
        if result == TAKEN and (not self.watches or self.occupy()):
            return self.admit()
        if result == DENIED or result == SHORT and not self.can_wait_for_tokens():
            return self.refuse_for_tokens(result)
        if self.refusal is None:
            self.ledger.undo(self.charges, self.size)
            self.waiting = True
        return 0

    cdef bint take_rations(self) except -1:
        cdef Claim claim = self.claims
        cdef uint64_t delay
        while claim is not None:
            if claim.rule.adaptive:
                claim.ration = Ration.__new__(Ration)
                delay = claim.ration.take(self.attachment, self.charges + claim.first,
                                          claim.last - claim.first, claim.rule.is_global)
                if delay:
                    self.ledger.look(self.charges, self.size)
                    if not self.can_wait_for_tokens():  # over its own quota, whatever the load
                        self.refuse_for_tokens(SHORT)
                    else:  # the scale may well be whole before a slow bucket's next token
                        self.refuse(
                            claim, scaled_down(claim.rule.record.name, min(delay / 1e9, 30)))
                    return False
            claim = claim.next
        return True

    cdef int undo(self) except -1:
        """Give back every token."""
        cdef Claim claim = self.claims
        while claim is not None:
            if claim.ration is not None:
                claim.ration.undo()
            claim = claim.next
        return self.ledger.undo(self.charges, self.size)

    cdef bint pass_breakers(self) except -1:
        cdef Claim claim = self.claims
        while claim is not None:
            if claim.rule.breaker is not None and not (claim.rule.shadow or claim.repeat):
                if claim.rule.breaker.is_open():
                    self.refuse(claim, claim.rule.breaker.refusal(IS_OPEN))
                    return False
            claim = claim.next
        return True

    cdef bint can_wait_for_tokens(self) noexcept:
        cdef Claim claim = self.claims
        while claim is not None:
            if longest_delay(
                    self.charges + claim.first, claim.last - claim.first) > claim.rule.wait:
                return False
            claim = claim.next
        return True

    cdef bint take(self, Claim claim, uint64_t resource, uint64_t limit, Slot* slot) except -1:
        """Take a slot, unless others in this process have been waiting longer for it."""
        if limit == 0:
            return True
        own_ticket(self.host)
        line = self.host.lines.get(resource) if self.host.lines else None
        if line is None or 0 < self.arrival <= (<Permit>(<list>line)[0].permit).arrival:
            if take_slot(self.host, resource, limit, slot):
                return True
        if claim.rule.shadow:
            claim.shadowed = True
            return True
        self.blocker = claim
        self.resource = resource
        self.vacate()
        if claim.rule.wait == 0:
            self.refuse(claim, overloaded(claim.rule.record.name))
        return False

    cdef bint take_for_rule(self, Claim claim) except -1:
        cdef CompiledRule rule = claim.rule
        cdef uint64_t now, ticket
        if rule.governor is None:
            return self.take(claim, rule.record.digest, rule.concurrency, &claim.slot)
        # The queue that a governor guards is inside this process, so its slots are too.
        now, ticket = read_clock(self.attachment.clock), own_ticket(self.host)
        rule.governor.heed(self.host.memory.load.resets)
        if self.take(claim, vary(vary(rule.record.digest, 3), ticket),
                     rule.governor.allowance(ticket, now), &claim.slot):
            return True
        rule.governor.press(now)
        return False

    cdef bint occupy(self) except -1:
        """Take every slot and breaker call, or none. Failing with no refusal, it may wait."""
        cdef Claim claim = self.claims
        cdef CompiledRule rule
        cdef int verdict
        while claim is not None:
            rule = claim.rule
            claim.shadowed = False
            # Not the bare key: a global one is the rule's own hash.
            if not self.take(claim, vary(claim.key, 1), rule.concurrency_per_key, &claim.key_slot):
                return False
            if not claim.repeat and not self.take_for_rule(claim):
                return False
            claim = claim.next
        claim = self.claims
        while claim is not None:
            rule = claim.rule
            if rule.breaker is not None and not claim.repeat:
                verdict = rule.breaker.admit(&claim.call)
                if verdict != ADMITTED and not rule.shadow:
                    self.vacate()
                    self.refuse(claim, rule.breaker.refusal(verdict))
                    return False
                claim.shadowed |= verdict != ADMITTED
            claim = claim.next
        return True

    cdef int vacate(self) except -1:
        cdef Claim claim = self.claims
        while claim is not None:
            release_slot(self.host, &claim.slot)
            release_slot(self.host, &claim.key_slot)
            if claim.visit.is_open:
                claim.rule.governor.end(&claim.visit, read_clock(self.attachment.clock))
            if claim.call.ticket:
                claim.rule.breaker.finish(&claim.call, NEITHER)
            claim = claim.next
        return 0

    cdef int admit(self) except -1:
        cdef Claim claim = self.claims
        cdef size_t i
        self.waiting = False
        if not self.is_for_view:
            self.served = True
            count_request(self.host, WAS_SERVED)
        while claim is not None:
            if claim.rule.shadow:
                for i in range(claim.first, claim.last):
                    claim.shadowed |= is_short(&self.charges[i])
                if claim.shadowed:  # a refusal would have cost nothing
                    self.ledger.undo(self.charges + claim.first, claim.last - claim.first)
            if not claim.repeat:
                claim.served = not claim.shadowed
                count(claim.rule.record, SHADOWED if claim.shadowed else SERVED)
                if claim.rule.governor is not None:
                    claim.rule.governor.begin(&claim.visit, read_clock(self.attachment.clock))
                if claim.call.ticket:
                    count(claim.rule.breaker._record, SERVED)
            claim = claim.next
        return 0

    cdef int refuse(self, Claim claim, object refusal) except -1:
        cdef Claim other = self.claims
        cdef size_t i
        self.refusal = refusal
        self.waiting = self.watches = False
        count_refusal(claim.rule.record, refusal)
        if refusal.cause == "breaker":
            count(claim.rule.breaker._record, REFUSED)
        if not self.is_for_view:
            count_request(self.host, WAS_REFUSED)
        while other is not None:
            if other.rule is not claim.rule and not other.repeat:
                tally(other.rule.record, REFUSED_ELSEWHERE)
            other = other.next
        self.undo()
        if refusal.status != 429:
            self.ledger.look(self.charges, self.size)
            for i in range(self.size):
                self.charges[i].delay = 0
        return 0

    cdef int refuse_for_tokens(self, int result) except -1:
        """Blame the rule whose tokens are furthest away: waiting for those is enough for all."""
        cdef uint64_t delay = longest_delay(self.charges, self.size)
        cdef Claim claim = self.claims
        if result == DENIED:
            while claim.rule.on_outage != DENY or claim.rule.shadow or claim.first == claim.last:
                claim = claim.next
            return self.refuse(claim, unverifiable(claim.rule.record.name))
        while claim.next is not None and longest_delay(
                self.charges + claim.first, claim.last - claim.first) != delay:
            claim = claim.next
        return self.refuse(claim, rate_limited(claim.rule.record.name, as_seconds(delay)))

    cdef int add_headers_to(self, list headers, bint binary) except -1:
        self.absorb_views()
        return add_headers(headers, self.style, binary, self.charges, self.size,
                           self.refusal is not None or self.view_was_refused)

    def headers(self, bint binary=False):
        """The rate-limit headers: as text, or as ASGI's lower-case bytes."""
        cdef list headers = []
        self.add_headers_to(headers, binary)
        return headers

    cpdef finish(self, int status, object error, bint complete):
        """The response is over; only the first call counts.

        `status` is 0 if none was given, `error` is what the app raised, and `complete` is false
        if the response was cut short.
        """
        cdef Claim claim
        cdef Outcome outcome
        self.absorb_views()
        if not status and isinstance(error, Refused):
            self.overturn()
        claim = self.claims
        if self.finished or not self.watches:
            return
        self.finished = True
        if isinstance(error, Exception) and not status:
            status = error.status if isinstance(error, Refused) else 500
        elif error is None and status >= 500:
            error = self.request.raw.pop(RAISED, None)
        try:
            while claim is not None:
                if claim.call.ticket:
                    if self.request.raw.get(EXCUSED):
                        outcome = NEITHER
                    elif error is not None:
                        outcome = claim.rule.breaker.judge(error)
                    elif status >= 500:
                        outcome = FAILURE
                    else:
                        outcome = SUCCESS if complete and 0 < status < 400 else NEITHER
                    claim.rule.breaker.finish(&claim.call, outcome)
                if (status and claim.rule.charge_when is not None
                        and not claim.rule.charge_when(status)):
                    self.ledger.refund(self.charges + claim.first, claim.last - claim.first)
                claim = claim.next
        finally:
            self.vacate()
