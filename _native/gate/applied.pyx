"""The linked list of rules that apply to a request. Each function starts at the given entry."""

cimport cython

from ..ratelimit.bans cimport note_strike
from ..ratelimit.charges cimport DENY, longest_delay
from ..shm.layout cimport REFUSED_BY_VIEW, REFUSED, REFUSED_ELSEWHERE
from ..shm.records cimport count, count_refusal, tally
from ..shm.slots cimport key_slots_of, slots_in_use
from ..shm.top_keys cimport HEAVIEST


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class AppliedRule:
    """One rule as it applies to one request: its key, its charges and the slots that it holds."""


cdef inline uint64_t _delay(AppliedRule applied, const Charge* charges) noexcept:
    return longest_delay(charges + applied.first, applied.last - applied.first)


cdef AppliedRule find_open_breaker(AppliedRule applied):
    while applied is not None:
        if applied.rule.breaker is not None and not (applied.rule.shadow or applied.is_extra):
            if applied.rule.breaker.is_open():
                break
        applied = applied.next
    return applied


cdef AppliedRule take_all_slots(AppliedRule applied, const Turn* turn):
    """Take each rule's slots. Stop at the first rule that has none free, and return it."""
    while applied is not None and (applied.held is None or applied.held.take_slots(
            applied.key, applied.is_extra and not applied.needs_slot, turn)):
        applied = applied.next
    return applied


cdef bint can_wait_for_tokens(AppliedRule applied, const Charge* charges) noexcept:
    while applied is not None and _delay(applied, charges) <= applied.rule.wait:
        applied = applied.next
    return applied is None


cdef AppliedRule find_by_delay(AppliedRule applied, const Charge* charges, uint64_t delay):
    while applied.next is not None and _delay(applied, charges) != delay:
        applied = applied.next
    return applied


cdef bint _may_be_refunded(AppliedRule applied) noexcept:
    """Whether a running request of this key holds tokens that `charge_when` may give back."""
    return applied.rule.charge_when is not None and slots_in_use(
        applied.rule.record.host, key_slots_of(applied.key))


cdef AppliedRule note_strikes(
    AppliedRule applied, Store store, Charge* charges, AppliedRule blamed
):
    """Count a refusal against each rule that bans and refused too. Return one that had banned."""
    cdef AppliedRule banning = None
    while applied is not None:
        if applied.has_ban and (applied is blamed or _delay(applied, charges) > applied.rule.wait):
            if note_strike(store, applied.rule.ban, charges + applied.first,
                           applied.last - applied.first, _may_be_refunded(applied)):
                banning = applied
        applied = applied.next
    return banning


cdef AppliedRule find_denying_in_outage(AppliedRule applied):
    """Return the first rule that charges tokens under `on_outage="deny"`. One must exist."""
    while applied.rule.on_outage != DENY or applied.rule.shadow or applied.first == applied.last:
        applied = applied.next
    return applied


cdef int release_all(AppliedRule applied) except -1:
    while applied is not None:
        if applied.held is not None:
            applied.held.release()
        applied = applied.next
    return 0


cdef void undo_scaled(AppliedRule applied) noexcept:
    while applied is not None:
        if applied.scaled is not None:
            applied.scaled.undo()
        applied = applied.next


cdef int count_keys(AppliedRule applied, Request request) except -1:
    while applied is not None:
        if applied.rule.lists.is_keyed and not applied.is_extra:
            applied.rule.lists.note(HEAVIEST, request, applied.listed_key)
        applied = applied.next
    return 0


cdef int count_refused(
    AppliedRule applied, Request request, AppliedRule blamed, object refusal
) except -1:
    count_refusal(blamed.rule.record, refusal)
    blamed.rule.lists.note_refused(request, blamed.listed_key, refusal)
    if refusal.cause == "breaker":
        count(blamed.rule.breaker._record, REFUSED)
    while applied is not None:
        if applied.rule is not blamed.rule and not applied.is_extra:
            tally(applied.rule.record, REFUSED_ELSEWHERE)
        applied = applied.next
    return 0


cdef void count_refused_by_view(AppliedRule applied) noexcept:
    while applied is not None:
        if applied.served:
            tally(applied.rule.record, REFUSED_BY_VIEW)
        applied.served = False
        applied = applied.next
