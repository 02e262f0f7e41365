"""A request's claims, one for each rule. Each function goes through them, from the one given."""

cimport cython

from ..ratelimit.charges cimport DENY, longest_delay
from ..shm.layout cimport OVERTURNED, REFUSED, REFUSED_ELSEWHERE
from ..shm.records cimport count, count_refusal, tally


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Claim:
    """What one rule asks of one request."""


cdef inline uint64_t _delay(Claim claim, const Charge* charges) noexcept:
    return longest_delay(charges + claim.first, claim.last - claim.first)


cdef Claim with_open_breaker(Claim claim):
    while claim is not None:
        if claim.rule.breaker is not None and not (claim.rule.shadow or claim.repeat):
            if claim.rule.breaker.is_open():
                break
        claim = claim.next
    return claim


cdef Claim short_of_slots(Claim claim, uint64_t arrival):
    """Take their slots, up to the first that cannot have its own."""
    while claim is not None and (claim.hold is None or claim.hold.take_slots(
            claim.key, claim.repeat and not claim.needs_slot, arrival)):
        claim = claim.next
    return claim


cdef bint can_wait_for_tokens(Claim claim, const Charge* charges) noexcept:
    while claim is not None and _delay(claim, charges) <= claim.rule.wait:
        claim = claim.next
    return claim is None


cdef Claim with_delay(Claim claim, const Charge* charges, uint64_t delay):
    while claim.next is not None and _delay(claim, charges) != delay:
        claim = claim.next
    return claim


cdef Claim denying_in_outage(Claim claim):
    """There must be one."""
    while claim.rule.on_outage != DENY or claim.rule.shadow or claim.first == claim.last:
        claim = claim.next
    return claim


cdef int vacate(Claim claim) except -1:
    while claim is not None:
        if claim.hold is not None:
            claim.hold.release()
        claim = claim.next
    return 0


cdef void undo_rations(Claim claim) noexcept:
    while claim is not None:
        if claim.ration is not None:
            claim.ration.undo()
        claim = claim.next


cdef int count_refused(Claim claim, Claim blamed, object refusal) except -1:
    count_refusal(blamed.rule.record, refusal)
    if refusal.cause == "breaker":
        count(blamed.rule.breaker._record, REFUSED)
    while claim is not None:
        if claim.rule is not blamed.rule and not claim.repeat:
            tally(claim.rule.record, REFUSED_ELSEWHERE)
        claim = claim.next
    return 0


cdef void count_overturned(Claim claim) noexcept:
    while claim is not None:
        if claim.served:
            tally(claim.rule.record, OVERTURNED)
        claim.served = False
        claim = claim.next
