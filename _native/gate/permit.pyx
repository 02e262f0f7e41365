"""One request's way through the gate: breakers, then tokens, then slots; all of them or none."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING

from ..breaker.state_machine cimport IS_OPEN
from ..ratelimit.charges cimport is_short, longest_delay, prepare
from .applied cimport (
    can_wait_for_tokens, count_overturned, count_refused, denying_in_outage, short_of_slots,
    undo_rations, vacate, with_delay, with_open_breaker,
)
from ..base.clock cimport as_seconds
from ..http.headers cimport add_headers
from .held_slots cimport new_hold
from ..shm.layout cimport SERVED, SHADOWED, WAS_OVERTURNED, WAS_REFUSED, WAS_SERVED
from ..ratelimit.store cimport DENIED, SHORT, TAKEN
from ..ratelimit.rate cimport Rate
from ..shm.records cimport count, count_request, host_digest
from ..overload.scaling cimport Ration, is_scaled

from ..base.refusals import Refused, overloaded, rate_limited, scaled_down, unverifiable

# Set in the environ or scope when a failure is not the route's fault.
EXCUSED = "pyguard.excused"
# Set there to the exception that a framework has turned into its own 500.
RAISED = "pyguard.raised"
# Set there once a refusal has its answer, which then passes any adapter as it is.
ANSWERED = "pyguard.answered"
# A list there of the permits of the view's own limits; None stands for a refusal that it raised.
VIEW_PERMITS = "pyguard.view_permits"
cdef str _VIEW_PERMITS = VIEW_PERMITS


cpdef bint is_event_stream(list headers) except -1:
    """Such a response has begun once its headers are sent: its first event may be far off."""
    for name, value in headers:
        if len(name) == 12 and name.lower() == "content-type":
            return value.lower().startswith("text/event-stream")
    return False


cdef void _move(Charge* to, const Charge* charges, size_t size) noexcept:
    cdef size_t i
    for i in range(size):
        to[i] = charges[i]
        if charges[i].shape == &charges[i].share:
            to[i].shape = &to[i].share


@cython.final
@cython.freelist(8)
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

    cdef int make_room(self, size_t more) except -1:
        cdef bytearray spilled
        if self.size + more > self.room:
            spilled = bytearray(2 * (self.size + more) * sizeof(Charge))
            _move(<Charge*>PyByteArray_AS_STRING(spilled), self.charges, self.size)
            self.spilled_charges = spilled
            self.charges = <Charge*>PyByteArray_AS_STRING(spilled)
            self.room = 2 * (self.size + more)
        return 0

    cdef int append(self, Claim claim) except -1:
        if self.claims is None:
            self.claims = claim
        else:
            (<Claim>self.last_claim).next = claim
        self.last_claim = <PyObject*>claim
        return 0

    cdef int absorb_views(self) except -1:
        """Take over the permits that the request got further in, from the limits of its view.

        Their headers are then written, and their slots released, with the rest. If one was
        refused, the view has not run, and the request keeps nothing.
        """
        cdef Permit inner
        cdef Claim claim
        if not self.request.has(_VIEW_PERMITS) or self.is_for_view:
            return 0
        for inner in self.request.raw.pop(_VIEW_PERMITS):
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
            inner.claims = None
            inner.size = inner.watches = 0
            if inner.refusal is not None:
                self.view_was_refused = True
                self.undo()
                self.overturn()
        if self.finished:  # they came after the response, as on an open WebSocket
            vacate(self.claims)
        return 0

    cdef void overturn(self) noexcept:
        """The view has refused what was counted as served. Counters never fall, so count that."""
        if self.served:
            count_request(self.ledger.attachment.host, WAS_OVERTURNED)
        self.served = False
        count_overturned(self.claims)

    cdef int claim(
        self, CompiledRule rule, tuple rates, uint64_t key, double cost, bint repeat
    ) except -1:
        cdef Claim claim = Claim.__new__(Claim)
        cdef Charge* charge
        self.make_room(len(rates))
        claim.rule = rule
        claim.rates = rates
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
        if rule.holds:
            claim.key = host_digest(rule.record, key)
            claim.hold = new_hold(rule, self.ledger.attachment)
            self.has_breaker |= rule.breaker is not None
        self.watches |= rule.holds or rule.charge_when is not None
        return 0

    cdef int enter(self) except -1:
        cdef int result
        if is_scaled(self.ledger.attachment.host.memory) and not self.take_rations():
            return 0
        if self.has_breaker:
            claim = with_open_breaker(self.claims)
            if claim is not None:
                return self.refuse(claim, claim.rule.breaker.refusal(IS_OPEN))
        result = self.ledger.take(self.charges, self.size)
        if result == TAKEN and (not self.watches or self.occupy()):
            return self.admit()
        if result == DENIED or result == SHORT and not can_wait_for_tokens(
                self.claims, self.charges):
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
                delay = claim.ration.take(self.ledger.attachment, self.charges + claim.first,
                                          claim.last - claim.first, claim.rule.is_global)
                if delay:
                    self.ledger.look(self.charges, self.size)
                    if not can_wait_for_tokens(self.claims, self.charges):
                        self.refuse_for_tokens(SHORT)  # over its own quota, whatever the load
                    else:  # the scale may well be whole before a slow bucket's next token
                        self.refuse(
                            claim, scaled_down(claim.rule.record.name, min(delay / 1e9, 30)))
                    return False
            claim = claim.next
        return True

    cdef int undo(self) except -1:
        """Give back every token."""
        undo_rations(self.claims)
        return self.ledger.undo(self.charges, self.size)

    cdef bint occupy(self) except -1:
        """Take every slot and breaker call, or none. Failing with no refusal, it may wait."""
        cdef Claim claim = short_of_slots(self.claims, self.arrival)
        if claim is not None:
            self.blocker = claim
            vacate(self.claims)
            if claim.rule.wait == 0:
                self.refuse(claim, overloaded(claim.rule.record.name))
            return False
        claim = self.claims
        while claim is not None:
            if claim.rule.breaker is not None and not claim.repeat:
                refusal = claim.hold.pass_breaker()
                if refusal is not None:
                    vacate(self.claims)
                    self.refuse(claim, refusal)
                    return False
            claim = claim.next
        return True

    cdef int admit(self) except -1:
        cdef Claim claim = self.claims
        cdef bint shadowed
        cdef size_t i
        self.waiting = False
        if not self.is_for_view:
            self.served = True
            count_request(self.ledger.attachment.host, WAS_SERVED)
        while claim is not None:
            shadowed = False
            if claim.rule.shadow:
                shadowed = claim.hold is not None and claim.hold.fell_short
                for i in range(claim.first, claim.last):
                    shadowed |= is_short(&self.charges[i])
                if shadowed:  # a refusal would have cost nothing
                    self.ledger.undo(self.charges + claim.first, claim.last - claim.first)
            if not claim.repeat:
                claim.served = not shadowed
                count(claim.rule.record, SHADOWED if shadowed else SERVED)
                if claim.hold is not None:
                    claim.hold.begin()
            claim = claim.next
        return 0

    cdef int refuse(self, Claim claim, object refusal) except -1:
        cdef size_t i
        self.refusal = refusal
        self.waiting = self.watches = False
        count_refused(self.claims, claim, refusal)
        if not self.is_for_view:
            count_request(self.ledger.attachment.host, WAS_REFUSED)
        self.undo()
        if refusal.status != 429:
            self.ledger.look(self.charges, self.size)
            for i in range(self.size):
                self.charges[i].delay = 0
        return 0

    cdef int refuse_for_tokens(self, int result) except -1:
        """Blame the rule whose tokens are furthest away: waiting for those is enough for all."""
        cdef uint64_t delay = longest_delay(self.charges, self.size)
        if result == DENIED:
            claim = denying_in_outage(self.claims)
            return self.refuse(claim, unverifiable(claim.rule.record.name))
        claim = with_delay(self.claims, self.charges, delay)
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

    cpdef uploaded(self):
        """The whole request is here. This and the next two are for the route's breakers."""
        cdef Claim claim = self.breaker_claims()
        while claim is not None:
            if claim.hold is not None:
                claim.hold.uploaded()
            claim = claim.next

    cpdef answered(self, int status):
        """A streamed response has begun."""
        cdef Claim claim = self.breaker_claims()
        while claim is not None:
            if claim.hold is not None:
                claim.hold.answered(status)
            claim = claim.next

    cpdef abandoned(self):
        """The client has left, after sending its whole request."""
        cdef Claim claim = self.breaker_claims()
        while claim is not None:
            if claim.hold is not None:
                claim.hold.abandoned()
            claim = claim.next

    cdef Claim breaker_claims(self):
        """The first claim, if any has a breaker that the request's end may still count for."""
        self.absorb_views()
        if self.has_breaker and not (self.finished or self.request.has(EXCUSED)):
            return self.claims
        return None

    cpdef finish(self, int status, object error, bint complete):
        """The response is over; only the first call counts.

        `status` is 0 if none was given, `error` is what the app raised, and `complete` is false
        if the response was cut short.
        """
        cdef Claim claim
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
                if claim.hold is not None and claim.hold.call.ticket:
                    claim.hold.judge(status, error, complete, self.request.raw.get(EXCUSED))
                if (status and claim.rule.charge_when is not None
                        and not claim.rule.charge_when(status)):
                    self.ledger.refund(self.charges + claim.first, claim.last - claim.first)
                claim = claim.next
        finally:
            vacate(self.claims)
