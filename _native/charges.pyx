"""Takes tokens from several buckets, from all of them or from none, and gives them back."""

from .bucket cimport debt_of, delay_for, needs_reshaping
from .clock cimport read_clock
from .table cimport Spot, find, note_refusal

ON_OUTAGE = {"local": LOCAL, "share": SHARE, "deny": DENY}


cdef inline bint _look(Table* table, Clock clock, Charge* charge, Spot* spot) noexcept nogil:
    """Fill in the debt and the delay, and say whether the bucket has an entry."""
    cdef bint found = find(table, charge.digest, spot)
    # Read after the entry: a time from before another worker's charge would overstate the debt.
    charge.at = read_clock(clock)
    charge.debt = debt_of(charge.shape, spot.seen, charge.at) if found else 0
    charge.delay = delay_for(charge.shape, charge.debt, charge.price)
    return found


cdef inline bint _write(
    Table* table, Charge* charge, Spot* spot, bint found, uint64_t debt
) noexcept nogil:
    return write_debt(table, charge.shape, charge.digest, spot if found else NULL, debt, charge.at)


cdef inline bint _can_pay(
    Table* table, Clock clock, Charge* charge, Spot* spot, bint* found
) noexcept nogil:
    found[0] = _look(table, clock, charge, spot)
    if not is_short(charge):
        return True
    if found[0] and charge.shape.burst:
        note_refusal(spot, charge.digest, charge.at)
        if needs_reshaping(charge.shape, spot.seen, charge.at):
            _write(table, charge, spot, True, charge.debt)  # from now it refills at the new rate
    return False


cdef inline bint _take(Table* table, Clock clock, Charge* charge) noexcept nogil:
    cdef Spot spot
    cdef bint found = False
    while _can_pay(table, clock, charge, &spot, &found):
        if charge.price == 0:
            return True
        if _write(table, charge, &spot, found, charge.debt + charge.price):
            charge.debt += charge.price
            charge.taken = True
            return True
    return False


cdef bint _all_can_pay(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    cdef Spot spot
    cdef bint found = False, enough = True
    cdef size_t i
    for i in range(count):
        if not _can_pay(table, clock, &charges[i], &spot, &found) and not charges[i].shadow:
            enough = False
    return enough


cdef bint take_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    """Check all, charge in order, and undo if another worker emptied a bucket in between."""
    cdef size_t i
    if count > 1 and not _all_can_pay(table, clock, charges, count):
        return False
    for i in range(count):
        if not _take(table, clock, &charges[i]) and not charges[i].shadow:
            undo_all(table, clock, charges, i)
            return False
    return True


cdef void look_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    cdef Spot spot
    cdef size_t i
    for i in range(count):
        _look(table, clock, &charges[i], &spot)


cdef void overwrite(Table* table, Clock clock, const Charge* charge, uint64_t debt) noexcept nogil:
    cdef Charge copy = charge[0]
    cdef Spot spot
    cdef bint found
    while True:
        found = _look(table, clock, &copy, &spot)
        if not (found or debt) or _write(table, &copy, &spot, found, debt):
            return


cdef uint64_t debt_since(const Charge* charge, uint64_t now) noexcept nogil:
    """What the debt would be now, had nobody come after this charge."""
    cdef uint64_t elapsed = now - charge.at
    if elapsed > charge.debt // charge.shape.ticks_per_ns:
        return 0
    return charge.debt - elapsed * charge.shape.ticks_per_ns


cdef uint64_t _still_owed(const Charge* now, const Charge* then) noexcept nogil:
    """The part of a charge that can be undone without ever admitting one too many.

    Not what has refilled since, which a full bucket would have spilled. And not what later
    waiters have been placed behind: their turns are fixed, and would be given out twice.
    """
    cdef uint64_t owed = debt_since(then, now.at)
    if now.debt > max(owed, now.shape.capacity):
        return min(owed, now.price - min(now.price, now.debt - owed))
    return min(owed, now.price)


cdef void _lower(Table* table, Clock clock, Charge* charge, const Charge* then) noexcept nogil:
    cdef Spot spot
    cdef uint64_t debt
    while _look(table, clock, charge, &spot):
        debt = charge.debt - min(
            charge.debt, charge.price if then == NULL else _still_owed(charge, then))
        if _write(table, charge, &spot, True, debt):
            charge.debt = debt
            break
    charge.taken = False


cdef void undo_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    cdef Charge then
    cdef size_t i
    for i in range(count):
        if charges[i].taken:
            then = charges[i]
            _lower(table, clock, &charges[i], &then)
            charges[i].delay = 0


cdef void give_back(Table* table, Clock clock, Charge* charge) noexcept nogil:
    """Put the whole price back, up to a full bucket."""
    _lower(table, clock, charge, NULL)
