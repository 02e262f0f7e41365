"""Takes tokens from several buckets, from all of them or from none, and gives them back."""

from ..base.clock cimport NEVER, read_clock
from ..shm.entry cimport encode_count, encode_span, expiry_of_count, is_junk, number_of, span_of
from .bucket cimport BAN, ROLLING, convert, delay_for, delay_in, drain_of, most_debt, same_share
from .intervals cimport is_too_short, read_drain

ON_OUTAGE = {"local": LOCAL, "share": SHARE, "deny": DENY}


cdef enum Found:
    NOTHING
    ENTRY
    STALE_ENTRY  # its debt was corrected on reading, so even a refusal rewrites it


cdef void adopt_drain(Charge* charge) noexcept nogil:
    """Fill in the debt and the delay from the tokens that another setting has used."""
    cdef const Shape* shape = charge.shape
    charge.debt = min(convert(charge.drain.debt, charge.drain.interval, shape.interval),
                      shape.deepest * shape.ticks_per_ns)
    charge.delay = delay_for(shape, charge.debt, charge.price)
    if lacks_tokens(charge) and charge.delay != NEVER:  # refused, so the old drain rate holds
        charge.delay = max(delay_in(shape, &charge.drain, charge.price), charge.max_delay + 1)


cdef inline Found _read(Table* table, Charge* charge, Pair entry) noexcept nogil:
    """Read an unrefilled entry into `charge.debt`; or `.drain`, if another setting wrote it."""
    cdef const Shape* shape = charge.shape
    cdef uint64_t ns = entry.tail - charge.at, ticks = ~entry.head & TICKS_MASK
    cdef Drain drain
    if shape.interval == 0 and (span_of(entry.head) != shape.span or ns > shape.deepest):
        charge.debt = same_share(shape, entry, charge.at)
        return STALE_ENTRY
    if shape.interval == 0 or not read_drain(table, charge.limit, entry.head, &drain):
        if is_too_short(shape.span, span_of(entry.head)):
            charge.debt = same_share(shape, entry, charge.at)
            return ENTRY
        drain.interval, drain.ticks_per_ns = shape.interval, shape.ticks_per_ns
        ticks = min(entry.head & TICKS_MASK, shape.ticks_per_ns - 1)
    if (drain.interval == shape.interval and drain.ticks_per_ns == shape.ticks_per_ns
            and ns <= shape.deepest):
        charge.debt = ns * shape.ticks_per_ns - ticks
    elif is_junk(entry, charge.at):
        charge.debt = shape.capacity
        return STALE_ENTRY
    else:
        drain.span = span_of(entry.head)
        drain.debt = min(ns, NEVER // 2 // drain.ticks_per_ns) * drain.ticks_per_ns - ticks
        charge.drain = drain
    return ENTRY


cdef uint64_t _read_count(const Charge* charge, Pair entry) noexcept nogil:
    """The debt of a window or a ban. A window's holds even past its expiry, since its key names it.
    """
    cdef uint64_t until = expiry_of_count(entry), deepest = charge.shape.deepest
    if charge.shape.kind == CALENDAR:
        return min(number_of(entry), deepest)
    return until - charge.at if charge.at < until <= charge.at + deepest else 0


cdef inline Found _look(Table* table, Clock clock, Charge* charge, Spot* spot) noexcept nogil:
    """Find the bucket, and fill in the charge's debt and delay."""
    cdef Found found = ENTRY if find(table, charge.digest, spot) else NOTHING
    # Read after the entry: a time from before another worker's charge would overstate the debt.
    charge.at = read_clock(clock)
    charge.debt = charge.drain.interval = 0
    if found and charge.shape.kind != ROLLING:
        charge.debt = _read_count(charge, spot.seen)
    elif found and spot.seen.tail > charge.at:
        found = _read(table, charge, spot.seen)
    if charge.drain.interval:
        adopt_drain(charge)
    else:
        charge.delay = delay_of(charge, charge.debt, charge.price)
    return found


cdef bint _write_count(
    Table* table, const Charge* charge, Spot* spot, uint64_t debt
) noexcept nogil:
    cdef Pair entry
    if charge.shape.kind == CALENDAR:
        entry = encode_count(charge.digest, charge.owner, debt, window_kept_until(charge))
    else:
        entry = encode_count(charge.digest, charge.owner, 0, charge.at + debt)
    entry.tail = entry.tail if debt else 0
    return write_entry(table, charge.digest, spot, entry, charge.at)


cdef inline bint _write(
    Table* table, Charge* charge, Spot* spot, Found found, uint64_t debt
) noexcept nogil:
    """Store a debt, which from then on drains at this charge's rate."""
    cdef uint64_t* code = <uint64_t*>&charge.shape.code
    if charge.shape.kind != ROLLING:
        if not _write_count(table, charge, spot if found else NULL, debt):
            return False
    elif not write_debt(table, charge.limit, drain_of(charge.shape, debt), code, charge.digest,
                        spot if found else NULL, charge.at):
        return False
    charge.debt = debt
    charge.drain.interval = 0
    return True


cdef bint _write_drain(
    Table* table, Charge* charge, Spot* spot, Found found, Drain drain
) noexcept nogil:
    """Store a debt that keeps draining at another setting's rate."""
    cdef uint64_t code = drain.span
    return write_debt(
        table, charge.limit, drain, &code, charge.digest, spot if found else NULL, charge.at)


cdef inline bint _can_pay(
    Table* table, Clock clock, Charge* charge, Spot* spot, Found* found
) noexcept nogil:
    found[0] = _look(table, clock, charge, spot)
    if not lacks_tokens(charge):
        return True
    if found[0] and charge.shape.burst:
        note_refusal(spot, charge.digest, charge.at)
        if found[0] == STALE_ENTRY:
            _write(table, charge, spot, ENTRY, charge.debt)
    return False


cdef inline bint _take(Table* table, Clock clock, Charge* charge) noexcept nogil:
    cdef Spot spot
    cdef Found found = NOTHING
    while _can_pay(table, clock, charge, &spot, &found):
        if charge.price == 0 or charge.shape.kind == BAN:
            return True
        if _write(table, charge, &spot, found, charge.debt + charge.price):
            charge.taken = True
            return True
    return False


cdef bint _all_can_pay(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    cdef Spot spot
    cdef Found found = NOTHING
    cdef bint enough = True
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


cdef void take_anyway(Table* table, Clock clock, Charge* charge) noexcept nogil:
    """Take the price, whatever the debt. One deeper than its span allows gets a longer span."""
    cdef const Shape* shape = charge.shape
    cdef uint64_t most = most_debt(shape), debt, span = 1
    cdef Drain drain
    cdef Spot spot
    cdef Found found
    while True:
        found = _look(table, clock, charge, &spot)
        debt = charge.debt
        if charge.drain.interval:
            debt = convert(charge.drain.debt, charge.drain.interval, shape.interval)
        debt = min(debt, most) + min(charge.price, most - min(debt, most))
        if debt <= shape.deepest * shape.ticks_per_ns:
            if _write(table, charge, &spot, found, debt):
                return
            continue
        while span < debt // shape.ticks_per_ns:  # a power of two, since each span takes a code
            span *= 2
        drain = drain_of(shape, debt)
        drain.span = encode_span(span)
        if _write_drain(table, charge, &spot, found, drain):
            return


cdef void overwrite(Table* table, Clock clock, const Charge* charge, uint64_t debt) noexcept nogil:
    cdef Charge copy = charge[0]
    cdef Spot spot
    cdef Found found
    while True:
        found = _look(table, clock, &copy, &spot)
        if not (found or debt) or _write(table, &copy, &spot, found, debt):
            return


cdef void copy_to_host(Table* table, Clock clock, const Charge* charge) noexcept nogil:
    """Overwrite the host's bucket with the debt that Redis reported for the charge."""
    cdef Charge copy = charge[0]
    cdef Spot spot
    if charge.drain.interval == 0:
        overwrite(table, clock, charge, charge.debt)
        return
    while not _write_drain(table, &copy, &spot, _look(table, clock, &copy, &spot), charge.drain):
        pass


cdef uint64_t debt_since(const Charge* charge, uint64_t now) noexcept nogil:
    """What the debt would be now, if nothing had been taken since this charge."""
    cdef uint64_t elapsed = 0 if charge.shape.kind == CALENDAR else now - charge.at
    if elapsed > charge.debt // charge.shape.ticks_per_ns:
        return 0
    return charge.debt - elapsed * charge.shape.ticks_per_ns


cdef uint64_t _still_owed(const Charge* now, const Charge* then) noexcept nogil:
    """The part of a charge that can be undone without ever admitting one too many.

    It excludes what has refilled since, which a full bucket would have spilled. It also excludes
    tokens that later waiters are queued behind: their turns are fixed, and would be given twice.
    """
    cdef uint64_t owed = debt_since(then, now.at)
    if now.debt > max(owed, now.shape.capacity) and now.shape.kind == ROLLING:
        return min(owed, now.price - min(now.price, now.debt - owed))
    return min(owed, now.price)


cdef void _credit(Table* table, Clock clock, Charge* charge, const Charge* then) noexcept nogil:
    cdef Spot spot
    cdef uint64_t back
    while _look(table, clock, charge, &spot):
        back = charge.price if then == NULL else _still_owed(charge, then)
        if charge.drain.interval == 0 or back == NEVER:
            if _write(table, charge, &spot, ENTRY, charge.debt - min(charge.debt, back)):
                break
        else:  # it takes no token, so the rest drain as before
            charge.drain.debt -= min(
                charge.drain.debt, convert(back, charge.shape.interval, charge.drain.interval))
            if _write_drain(table, charge, &spot, ENTRY, charge.drain):
                adopt_drain(charge)
                break
    charge.taken = False


cdef void undo_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil:
    cdef Charge then
    cdef size_t i
    for i in range(count):
        if charges[i].taken:
            then = charges[i]
            _credit(table, clock, &charges[i], &then)
            charges[i].delay = 0


cdef void give_back(Table* table, Clock clock, Charge* charge) noexcept nogil:
    """Put the whole price back, up to a full bucket."""
    _credit(table, clock, charge, NULL)
